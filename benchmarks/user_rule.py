"""The step time of a user's rule, over that of the same rule built in. The rule is Lion."""

import statistics

from common import make_parser, print_header, print_machine, print_row
from workloads import parameters

import leanstep
from leanstep.cli.training import timed
from leanstep.rule import Fraction, Hyperparams, Momentum, NonNegative, State, Value, ops, rule


@rule(
    state=dict(exp_avg=Momentum()),
    hyperparams=dict(lr=NonNegative(1e-4), betas=Fraction((0.9, 0.99)), weight_decay=NonNegative(0.0)),
)
def users_lion(p: Value, g: Value, state: State, hp: Hyperparams) -> Value:
    direction = ops.sign(ops.ema(state.exp_avg, g, hp.betas[0]))
    state.exp_avg = ops.ema(state.exp_avg, g, hp.betas[1])
    return p * (1 - hp.lr * hp.weight_decay) - hp.lr * direction


class UsersLion(leanstep.Optimizer, rule=users_lion):
    pass


def main() -> None:
    device = make_parser(__doc__, []).parse_args().device
    print_machine(device)
    print_header("Step time", "workload", "built in, ms", "a user's / built in")
    for workload in ("llama-fp32", "llama-bf16", "lora"):
        params = parameters(workload, device)
        pair = leanstep.Lion(params), UsersLion(params)
        rounds = [[timed(optimizer.step, device) for optimizer in pair] for _ in range(43)][2:]
        ratio = statistics.median(users / built_in for built_in, users in rounds)
        print_row([workload, f"{1e3 * statistics.median(x for x, _ in rounds):.1f}", f"{ratio:.2f}"])


if __name__ == "__main__":
    main()
