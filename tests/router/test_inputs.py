import pytest

from router import Config, InputError, load_config
from router.inputs import misspelt_variables


def test_a_variable_that_nearly_names_a_key_is_pointed_out():
    right = ["ROUTER_PORT", "ROUTER_LIMITS__BODY_READ_S", "ROUTER_SERVICE_HOST", "ROUTER_KEY", "WORKER"]
    wrong = {"ROUTER_API_KEY": "ROUTER_API_KEYS", "ROUTER_HEAVY_TRESHOLD": "ROUTER_HEAVY_THRESHOLD"}
    assert misspelt_variables([*right, *wrong], "ROUTER_", Config) == wrong


@pytest.mark.parametrize(
    ("given", "keys"),
    [({"api_keys": "secret"}, "name, key"), ({"valkey": "secret"}, "url, password"), ({"aggregators": [1]}, "url")],
)
def test_a_plain_value_where_a_section_belongs_is_told_the_section_s_keys(given, keys):
    with pytest.raises(InputError, match=f"pairs, from {keys}") as refusal:
        load_config(workers=["a:1"], **given)
    assert "secret" not in str(refusal.value)
