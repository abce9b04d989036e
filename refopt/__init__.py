"""An executable specification of optimizers and their state, in NumPy."""

from refopt import butterfly, interop, rotary_scaling, schedules
from refopt.arrays import Exact, FirstMoment, SecondMoment, TreeValue, Weights, zeros
from refopt.checkpoint import Checkpoint
from refopt.clipping import Clipping
from refopt.groups import Group, not_a_matrix
from refopt.manifolds import (
    SPD,
    Euclidean,
    Grassmann,
    LearnedCurvature,
    Lorentz,
    Manifold,
    PoincareBall,
    Product,
    Sphere,
    Stiefel,
)
from refopt.optimizer import Optimizer, OptimizerState
from refopt.records.files import load, save
from refopt.records.items import RecordError, from_item, into_item
from refopt.registry import register, unregister
from refopt.rotary import RotaryEncoding
from refopt.rows import RowGradient
from refopt.rule import Rule
from refopt.rules.adabelief import AdaBelief, AdaBeliefState
from refopt.rules.adadelta import AdaDelta, AdaDeltaState
from refopt.rules.adafactor import Adafactor, AdafactorState
from refopt.rules.adagrad import Adagrad, AdagradState
from refopt.rules.adam import Adam, AdamState
from refopt.rules.adamax import Adamax, AdamaxState
from refopt.rules.adamw import AdamW
from refopt.rules.adan import Adan, AdanState
from refopt.rules.ademamix import AdEMAMix, AdEMAMixState
from refopt.rules.asgd import ASGD, ASGDState
from refopt.rules.lamb import LAMB, LAMBState
from refopt.rules.lars import LARS, LARSState
from refopt.rules.lion import Lion, LionState
from refopt.rules.muon import Muon, MuonState
from refopt.rules.nadam import NAdam, NAdamState
from refopt.rules.normuon import NorMuon, NorMuonState
from refopt.rules.prodigy import Prodigy, ProdigyState
from refopt.rules.radam import RAdam, RAdamState
from refopt.rules.riemannian_adagrad import RiemannianAdagrad, RiemannianAdagradState
from refopt.rules.riemannian_adam import RiemannianAdam, RiemannianAdamState
from refopt.rules.riemannian_sgd import RiemannianSGD, RiemannianSGDState
from refopt.rules.rmsprop import RMSprop, RMSpropState
from refopt.rules.rprop import Rprop, RpropState
from refopt.rules.schedule_free_adamw import ScheduleFreeAdamW, ScheduleFreeAdamWState
from refopt.rules.sgd import SGD, SGDState
from refopt.rules.shampoo import Shampoo, ShampooState
from refopt.rules.soap import SOAP, SOAPState
from refopt.rules.twiddle import Twiddle, TwiddleState
from refopt.state import State
from refopt.twiddle_pair import TwiddleOptState
from refopt.validation import DecayRate, NonNegative, Positive

__all__ = [
    "ASGD",
    "LAMB",
    "LARS",
    "SGD",
    "SOAP",
    "SPD",
    "ASGDState",
    "AdEMAMix",
    "AdEMAMixState",
    "AdaBelief",
    "AdaBeliefState",
    "AdaDelta",
    "AdaDeltaState",
    "Adafactor",
    "AdafactorState",
    "Adagrad",
    "AdagradState",
    "Adam",
    "AdamState",
    "AdamW",
    "Adamax",
    "AdamaxState",
    "Adan",
    "AdanState",
    "Checkpoint",
    "Clipping",
    "DecayRate",
    "Euclidean",
    "Exact",
    "FirstMoment",
    "Grassmann",
    "Group",
    "LAMBState",
    "LARSState",
    "LearnedCurvature",
    "Lion",
    "LionState",
    "Lorentz",
    "Manifold",
    "Muon",
    "MuonState",
    "NAdam",
    "NAdamState",
    "NonNegative",
    "NorMuon",
    "NorMuonState",
    "Optimizer",
    "OptimizerState",
    "PoincareBall",
    "Positive",
    "Prodigy",
    "ProdigyState",
    "Product",
    "RAdam",
    "RAdamState",
    "RMSprop",
    "RMSpropState",
    "RecordError",
    "RiemannianAdagrad",
    "RiemannianAdagradState",
    "RiemannianAdam",
    "RiemannianAdamState",
    "RiemannianSGD",
    "RiemannianSGDState",
    "RotaryEncoding",
    "RowGradient",
    "Rprop",
    "RpropState",
    "Rule",
    "SGDState",
    "SOAPState",
    "ScheduleFreeAdamW",
    "ScheduleFreeAdamWState",
    "SecondMoment",
    "Shampoo",
    "ShampooState",
    "Sphere",
    "State",
    "Stiefel",
    "TreeValue",
    "Twiddle",
    "TwiddleOptState",
    "TwiddleState",
    "Weights",
    "butterfly",
    "from_item",
    "interop",
    "into_item",
    "load",
    "not_a_matrix",
    "register",
    "rotary_scaling",
    "save",
    "schedules",
    "unregister",
    "zeros",
]
