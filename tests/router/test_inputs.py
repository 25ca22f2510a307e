from router import Config
from router.inputs import misspelt_variables


def test_a_variable_that_nearly_names_a_key_is_pointed_out():
    right = ["ROUTER_PORT", "ROUTER_LIMITS__BODY_READ_S", "ROUTER_SERVICE_HOST", "ROUTER_KEY", "WORKER"]
    wrong = {"ROUTER_API_KEY": "ROUTER_API_KEYS", "ROUTER_HEAVY_TRESHOLD": "ROUTER_HEAVY_THRESHOLD"}
    assert misspelt_variables([*right, *wrong], "ROUTER_", Config) == wrong
