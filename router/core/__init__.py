"""Routing decisions, with no I/O, protocol, clock or global randomness."""

from router.core import commands, events
from router.core.admission.controller import Admission
from router.core.admission.load import held_prefill_s
from router.core.admission.places import Place
from router.core.cache.blocks import TEXT_BYTES_PER_TOKEN, chain, chain_seed, chain_tokens
from router.core.cache.event_index import KvEventIndex, Medium, PoolEventIndex
from router.core.cache.event_tree import Key
from router.core.cache.pool import KvPool
from router.core.cache.tiers import PRESUMED_MARGIN, InFlight
from router.core.cost.profile import Profile
from router.core.cost.speed import SLOW
from router.core.cost.tokens import Estimate, Known, TextFeatures, TokenEstimator
from router.core.explain import explain
from router.core.fleet import Fleet
from router.core.job import Job, Phase, Plan, Reason, Refusal, Wait
from router.core.leg import Leg, LegKind
from router.core.lru import LruDict
from router.core.model_names import ModelNames
from router.core.policies import POLICIES
from router.core.policies.plain import rendezvous
from router.core.request import Request, Usage
from router.core.retry import Cause, Failure, Retry
from router.core.scheduler import Scheduler
from router.core.sessions.session import Session, Turn
from router.core.settings import DEFAULT_POLICY, KvPoolSettings, ModelSettings, SchedulerSettings
from router.core.versions import Version1
from router.core.view import Policy, View
from router.core.worker import NO_LOAD, Load, Observation, Work, Worker
