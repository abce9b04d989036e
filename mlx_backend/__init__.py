"""refopt's optimizers on MLX. Use `import mlx_backend as optim` in place of `mlx.optimizers`."""

from mlx.optimizers import (
    Optimizer,
    cosine_decay,
    exponential_decay,
    join_schedules,
    linear_schedule,
    schedulers,
    step_decay,
)

from mlx_backend import butterfly
from mlx_backend.butterfly.twiddle_pair import TwiddleOptState
from mlx_backend.engine.clipping import clip_grad_norm
from mlx_backend.engine.row_gradients import value_and_row_grad
from mlx_backend.kernels.self_check import KernelWarning
from mlx_backend.manifolds import (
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
from mlx_backend.optimizers.base import RuleOptimizer
from mlx_backend.optimizers.groups import Group
from mlx_backend.optimizers.multi import MultiOptimizer
from mlx_backend.rotary import RotaryEncoding
from mlx_backend.rules.adabelief import AdaBelief
from mlx_backend.rules.adadelta import AdaDelta
from mlx_backend.rules.adafactor import Adafactor
from mlx_backend.rules.adagrad import Adagrad
from mlx_backend.rules.adam import Adam
from mlx_backend.rules.adamax import Adamax
from mlx_backend.rules.adamw import AdamW
from mlx_backend.rules.adan import Adan
from mlx_backend.rules.ademamix import AdEMAMix
from mlx_backend.rules.asgd import ASGD
from mlx_backend.rules.lamb import LAMB
from mlx_backend.rules.lars import LARS
from mlx_backend.rules.lion import Lion
from mlx_backend.rules.muon import Muon
from mlx_backend.rules.nadam import NAdam
from mlx_backend.rules.normuon import NorMuon
from mlx_backend.rules.own import Rule, register, unregister
from mlx_backend.rules.prodigy import Prodigy
from mlx_backend.rules.radam import RAdam
from mlx_backend.rules.riemannian_adagrad import RiemannianAdagrad
from mlx_backend.rules.riemannian_adam import RiemannianAdam
from mlx_backend.rules.riemannian_sgd import RiemannianSGD
from mlx_backend.rules.rmsprop import RMSprop
from mlx_backend.rules.rprop import Rprop
from mlx_backend.rules.schedule_free_adamw import ScheduleFreeAdamW
from mlx_backend.rules.sgd import SGD
from mlx_backend.rules.shampoo import Shampoo
from mlx_backend.rules.soap import SOAP
from mlx_backend.rules.twiddle import Twiddle
from mlx_backend.schedules import warmup_stable_decay
from mlx_backend.state.loss_scale import LossScaling
from refopt import (
    DecayRate,
    Exact,
    FirstMoment,
    NonNegative,
    Positive,
    RecordError,
    RowGradient,
    SecondMoment,
    TreeValue,
    Weights,
    not_a_matrix,
)

__all__ = [
    "ASGD",
    "LAMB",
    "LARS",
    "SGD",
    "SOAP",
    "SPD",
    "AdEMAMix",
    "AdaBelief",
    "AdaDelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "DecayRate",
    "Euclidean",
    "Exact",
    "FirstMoment",
    "Grassmann",
    "Group",
    "KernelWarning",
    "LearnedCurvature",
    "Lion",
    "Lorentz",
    "LossScaling",
    "Manifold",
    "MultiOptimizer",
    "Muon",
    "NAdam",
    "NonNegative",
    "NorMuon",
    "Optimizer",
    "PoincareBall",
    "Positive",
    "Prodigy",
    "Product",
    "RAdam",
    "RMSprop",
    "RecordError",
    "RiemannianAdagrad",
    "RiemannianAdam",
    "RiemannianSGD",
    "RotaryEncoding",
    "RowGradient",
    "Rprop",
    "Rule",
    "RuleOptimizer",
    "ScheduleFreeAdamW",
    "SecondMoment",
    "Shampoo",
    "Sphere",
    "Stiefel",
    "TreeValue",
    "Twiddle",
    "TwiddleOptState",
    "Weights",
    "butterfly",
    "clip_grad_norm",
    "cosine_decay",
    "exponential_decay",
    "join_schedules",
    "linear_schedule",
    "not_a_matrix",
    "register",
    "schedulers",
    "step_decay",
    "unregister",
    "value_and_row_grad",
    "warmup_stable_decay",
]
