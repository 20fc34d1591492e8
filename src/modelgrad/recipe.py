"""The constants that steer learning, all on one page. Every run saves the recipe that made it.

Settings override `discount`, `learning_rate` and `entropy`, and scale the exploration.
"""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


def _by_method(**values: Any) -> Mapping[str, Any]:
    return MappingProxyType(values)


class RoundsRecipe(NamedTuple):
    """The loop of `train`."""

    growth: float = 0.15  # the share of the data that a round adds
    shortest: int = 50  # real steps in a round
    longest: int = 400
    model_updates: int = 300  # in the shortest round
    policy_updates: int = 150
    effort: float = 0.5  # updates grow with a round's length to this power
    first_check: float = 150.0  # steps before the kind of model is first questioned
    check_growth: float = 1.6  # the data grows by this factor until it is questioned again
    mature: int = 8000  # steps after the objective last changed, the policy's rate falls
    decay: float = 0.75  # with the steps to this power
    ripening: tuple[float, float] = (0.45, 0.75)  # between these shares of a long run's steps,
    long_run: int = 4000  # once it has this many,
    ripe_rate: float = 0.4  # the rate falls to this share as well,
    ripe_noise: float = 0.25  # the real noise to this,
    averaging: float = 0.3  # and the agent's weights go only this share of the way to each round's
    adjusting: int = 3  # the policy's updates are this many times more when the discount has risen
    offline: int = 6  # the first round's updates are this many times more with earlier data
    longest_episode: int = 1000  # `cem` and `reinforce` cut a real episode here
    first_steps: int = 500  # their first round only shows how large the states are
    first_episodes: int = 4


class ExploringRecipe(NamedTuple):
    """Acting in the real system while learning."""

    hold: tuple[float, float] = (1.0, 40.0)  # steps for which a random action is held
    boldness: float = 1.6  # real noise over the policy's own, since small jitter averages out
    calming: float = 0.85  # its factor after a round whose episodes failed
    brief: int = 10  # within about so many steps,
    calmest: float = 0.5  # down to this share of it
    stall: int = 800  # steps in which no state mattered to the reward, before curiosity is tried
    gentle: float = 0.2  # the share of it that is left with earlier data
    persistence: float = 0.8  # how much of that noise carries over a step


class CautionRecipe(NamedTuple):
    """Learning from a start controller, or within limits. Actions span -1 to 1."""

    first_say: float = 0.02  # how far an action may at first differ from the start's
    # It may grow to this many times the difference that was held, or that was used for a moment.
    vouched: tuple[float, float] = (2.0, 1.1)
    held: int = 8  # steps for which it must have been held, where there are limits
    growth: float = 2.0  # the say's factor after a round that went as expected
    surprise: float = 2.0  # a round did not if its error was this many times the usual,
    explained: float = 0.3  # and more than this share of the states' change
    dither: float = 0.5  # the most that noise adds, as a share of the say
    persistence: float = 0.6  # how much of that noise carries over a step
    approach: float = 0.6  # a round may go this share of the way from the data to a limit,
    stride: float = 0.32  # and this share of the data's range away from any state in it
    longest_stride: float = 0.08  # but at most this share of the way from the start to a limit,
    least_margin: float = 0.025  # of which this share is always kept clear
    slight: float = 0.008  # strides shrink for errors beyond this share of that way and a surprise,
    least_reach: float = 0.25  # down to this share of themselves
    escape: int = 5  # steps from an intervention on, whose states are no ground to go on from
    chance_error: float = (
        2.0  # the shield expects what the model just missed, past this many errors
    )
    reserve: float = 0.4  # the share of an action's effect that safety must not count on
    reserved: tuple[float, ...] = (0, 1, 0, -0.7)  # the share of it that rollouts keep, in turn
    stretch: float = 1.5  # the shield allows for the states moving this many times as far
    reach: float = 0.7  # of a stride, for a policy,
    last_approach: float = 0.6  # and this share of that toward a limit, for the last one
    straying: float = 0.7  # what that distance again counts, in deviations past a limit
    # What the shield, a policy, and the last one keep clear of a limit, in errors of the model.
    margins: tuple[float, ...] = (3.0, 3.5, 4.0)
    widening: float = 1.5  # their factor each time that a limit is passed all the same
    clearance: float = 2.0  # the last policy is rejected if, in the model, it comes within so many,
    last_widening: float = 1.2  # and then its margin grows by this factor,
    rejections: int = 6  # at most so many times
    # The shares of the way from the start's action to the policy's that the shield tries.
    concessions: tuple[float, ...] = (1.0, 0.9, 0.75, 0.5)
    round_growth: float = 0.03  # limits are neared a round at a time, so rounds stay short
    relayed: float = 0.5  # of the rollouts, with limits: the fences are known only near the data
    kick: float = (
        1.0  # deviations by which half of the rollouts start beside the data, without limits
    )
    look_ahead: int = 20  # steps, and the model's history on top
    trespass: float = 10.0  # the policy's price for a deviation past its fence, in typical rewards
    trust_region: float = 5.0  # and for going past its say by as much again,
    move: float = 0.5  # and for the square of a move
    check_growth: float = 1.25  # with limits, the kind of model is questioned more often
    trial: tuple[int, int] = (32, 60)  # rollouts, and their steps, that compare policy and start
    imitation_updates: int = 300
    imitation_rows: int = 64
    imitation_rate: float = 0.01


class ModelRecipe(NamedTuple):
    """An environment's ensemble, and fitting by Adam."""

    slim: int = 32  # hidden units in every network of `train`,
    few: tuple[int, int] = (8, 4000)  # up to so many states and actions in a step, and in all steps
    width: int = 64  # hidden units otherwise,
    widest: tuple[int, int] = (128, 256)  # and at most: up to, and past,
    quantities: int = 32  # this many states and actions
    full_rank: int = 128  # past so many states, the linear path
    rank: int = 16  # has only this rank
    # From these steps on, with this held-out error, the model gains a layer, and then doubles.
    growth: tuple[tuple[int, float], ...] = ((1500, 0.005), (5000, 0.015))
    overfit: float = 2.5  # unless that error is this many times the one in training
    curved: float = 0.7  # or more than this share of a linear fit's, as where it is noise
    refit: int = 4000  # updates for a model that has grown
    history: int = 4  # rows that the observer of an `rnn` looks back
    latent: int = 8  # its hidden numbers
    horizon: int = 6  # the steps of free run that it is trained on
    # Of `fit`: the first, and one more for two steps, up to the second.
    updates: tuple[int, ...] = (3000, 20_000)
    batch: int = 32  # rows for each member
    deep_batch: int = 64  # once the model has gained a layer,
    deep_effort: float = 0.6  # and then, or with a rank, a round has this share of the updates
    rate: float = 0.01  # at `width`; a wider network takes it in proportion more gently
    weight_decay: float = 0.01
    recent: float = 0.25  # the share of a batch from the newest steps, where the policy now goes
    ridge: float = 0.001  # on the squared weights of a first linear fit
    shrinkage_rows: int = 5000
    shrinkage_gain: float = 0.9  # a blend of the two must leave less than this share of the error
    runaway: float = 3.0  # a round is undone if the relative error grows this much
    log_spread: tuple[float, ...] = (-5.0, 2.0)  # the range of the predicted noise
    ripple: float = 0.02  # a one-hot state's chance below this is no possibility
    sparse: float = 0.3  # a reward is sparse if this share of the steps pay its median
    rare: float = 0.1  # those that pay more then make up this share of a batch at least
    rare_rewards: float = 0.02  # the share at either end that the reward's unit leaves out,
    flat_rewards: float = 0.02  # unless that leaves less than this share of it
    jump: float = 5.0  # last rewards this many deviations out are learned apart from the others
    last_weight: float = 5.0  # of their squared error, beside the end's cross-entropy
    reward_headroom: float = 0.25  # predicted rewards pass those seen by this share at most
    # The reward reads the change of state faintly, to use it only at need.
    change_weight: float = 0.3
    invariant_miss: float = 0.001  # states lie this close to an equation, in typical changes
    rescale: float = 0.25  # standard units are renewed once they are off by this share,
    settled: int = 1000  # times the steps over these, since later a change upsets what is learned
    foldable: float = 4.0  # a change by less than this factor is folded into the networks
    unexplained: float = 0.02  # history is tried if this share of a state's change is missed,
    scant: float = 20.0  # plus this over the steps
    longest_lag: int = 16  # the most rows that it may reach back
    lag_evidence: float = 6.0  # what they must gain in the information criterion,
    least_lag_gain: float = 0.002  # and each number in the logarithm of the squared error
    rival_gains: tuple[float, float] = (0.3, 1.2)  # by which a rival must cut it: little, or much,
    luck: float = 14.0  # plus this over the root of the steps
    plenty: int = 3000  # from these steps on history also polishes contacts, which is not worth it,
    unexplained_in_plenty: float = 0.15  # so the bar rises for taking it up
    last_doubt: int = 9000  # history that was taken up is questioned until these steps


class PolicyRecipe(NamedTuple):
    """The model gradient in an environment. A pair is for a small task, and for a large one: that
    has more than `quantities` states and actions, or a model that had to grow."""

    quantities: int = 12
    discounts: tuple[float, ...] = (0.98, 0.99, 0.995)  # the last whose horizon is under
    view: tuple[float, float] = (0.21, 0.1)  # these shares of the longest episode, and of the data
    fading: float = 2.0  # rewards fade if they are this many standard errors lower beyond it,
    far_discount: float = 0.999  # which calls for this discount, in place of the last
    learning_rate: tuple[float, ...] = (3e-3, 2e-3)
    # The steps, the rows and the lambda of a batch: long, and short.
    rollouts: tuple[tuple[int, int, float], ...] = ((16, 32, 0.95), (8, 64, 0.85))
    long_view: float = 0.995  # the discount that calls for long ones on a large task too
    entropy: float = 0.022  # the weight of the head's entropy, in typical rewards
    wanted_spread: float = 0.4  # on a large task it is tuned toward this spread of the policy,
    temper: float = 0.3  # each round by their ratio to this power,
    boldest: float = 7.0  # up to this many times itself, and down by the square of the rate's fall
    # Where no reward is the median one, and where all are: the share of rollouts that go on from
    relayed: tuple[float, float] = (0.8, 0.5)  # where the last update's ended,
    promising: tuple[float, float] = (0.1, 0.3)  # and that start ahead of the best real rewards,
    foresight: float = 0.95  # as this discount finds them
    longest_episode: int = 200  # imagined without a critic
    # Rollouts that start where an episode did: with a critic, without.
    from_starts: tuple[float, ...] = (0.1, 0.5)
    leeway: float = 0.5  # imagined states stay within this share of their range beyond the data
    reach: float = 3.0  # a network reads a state far outside the data as this many deviations out
    # A Gaussian head's deviation: the least, the first and the most.
    spread: tuple[float, ...] = (0.004, 0.63, 1.0)
    planning_spread: tuple[float, ...] = (0.08, 0.63, 1.0)  # a planner must know other actions too
    saturation: float = 1.75  # a mean beyond this pays a steep price, since tanh hides its gradient
    # Of a discrete action's gradient is the score function: noisy, but right.
    score_share: float = 0.2
    loss_scale: float = 0.125  # brings a usual gradient under the norm at which Adam clips
    tests: int = 4  # batches on which the old and the new policy are compared after a round
    setback: float = 0.25  # the round is undone if it lost more than this many typical rewards
    critic_rate: tuple[float, ...] = (5.0, 2.5)  # as a multiple of the policy's
    polyak: float = 0.1  # how far the critic's slow copy follows in each update
    value_unit: float = 0.3  # a typical value, over that of a typical reward earned for ever
    updates: Mapping[str, int] = _by_method(gradient=1500, mpc=1000, cem=100, reinforce=1000)
    # Without the model's gradient, only a small network can be searched in reasonable time.
    small_layer: Mapping[str, int] = _by_method(cem=8, reinforce=32)


class ShapingRecipe(NamedTuple):
    """Changes to the user's objective."""

    familiar: float = 0.96  # the share of the data's states that bear no hazard
    hazard: float = 0.003  # the chance of an end at twice their squared distance from the mean,
    hazard_per_error: float = 0.15  # and this times the share of a change that the model misses
    least_variance: float = 0.001  # of the states in any direction
    axes: int = 64  # only so many of the directions count, those in which the states vary most


class GoalRecipe(NamedTuple):
    """Where an environment follows the goal convention. Shares are of the replayed steps."""

    later: float = 0.4  # get a goal that was achieved later in their episode,
    wait: float = 10.0  # after about so many steps
    other: float = 0.45  # get another episode's goal


class SearchRecipe(NamedTuple):
    """The cross-entropy method, planning with it, and REINFORCE."""

    population: int = 48
    elite: float = 0.2  # the share of the draws that is refitted to
    first_spread: float = 0.5
    # Added at each refit, or the search narrows before it finds anything.
    extra_spread: float = 0.15
    plans: int = 32  # candidates in each of `iterations` at every step of `mpc`
    iterations: int = 3
    plan_horizon: int = 12  # three times this without a critic
    plan_discount: float = 0.99  # without a critic
    plan_spread: float = 0.7  # of the first draws, in the units of a head's outputs
    departure: float = 0.3  # typical rewards, for each squared difference from the guide's action
    reinforce_rate: float = 0.01
    group: int = 8  # episodes that serve as each other's baseline


class TableRecipe(NamedTuple):
    """Where the observation and the action are one choice each."""

    discount: float = 0.99
    optimism: float = 0.5  # the weight of the doubt about an outcome, over its count
    sweeps: int = 2  # of value iteration at each step
    certainty: float = 10.0  # the logit of the best action
    longest_round: int = 2000


class LogRecipe(NamedTuple):
    """Identification. Credits and gains are in the logarithm of the held-out error."""

    lags: tuple[int, ...] = (4, 10, 30)  # rows that each first ARX model reads
    longest_delay: int = 60
    delay_evidence: int = 20  # a dead time is tried if it raises twice the log-likelihood by this
    margin: float = 0.25  # the hidden layer reads a column this share of its range beyond the log
    history: tuple[int, ...] = (10, 32)  # rows that the observer reads
    horizon: tuple[int, ...] = (32, 2000)  # rows in a free run,
    stretch: int = 400  # the most rows in a held-out stretch
    warm_up: int = 40  # rows that an observer runs before its one-step errors count
    decays: float = 4.0  # which lasts this many of the slowest time constant,
    growths: float = 2.0  # or of the time that an unstable rig's error takes to grow
    width: tuple[int, ...] = (12, 24)  # hidden units for a short log, and for a long one
    batch: int = 6000  # steps of free run; a log of fewer is short
    # The arithmetic of one fit: counted, not timed, so that one seed gives one result.
    work: float = 1e12
    # The share of it by which each stage ends.
    stages: tuple[float, ...] = (0.15, 0.45, 0.55, 0.6, 0.85)
    steps: int = 15  # of Levenberg-Marquardt, for a candidate
    long_steps: int = 40  # the same for one-step errors, whose valleys are flatter
    longest_steps: int = 200  # and for the best hidden layer of each order
    least_charge: float = 0.001  # what a weight must gain for each row, in twice the log-likelihood
    plausible: float = 3.0  # a longer dead time is preferred if it loses less than this of the same
    twins: float = 0.98  # the correlation from which two inputs can stand in for each other
    load_memory: float = 1000.0  # rows in which an unmeasured load fades
    residual_lags: int = 20
    above_noise: float = 2.0  # free runs are fitted too if they miss by this times the noise,
    # They win with less than this share of the square error, the first against a curved fit with
    # no load.
    free_run_shares: tuple[float, ...] = (3.0, 0.6)
    unexplained: float = 0.05  # under feedback it is biased by about what it leaves unexplained
    negligible: float = 0.001  # no other structure is sought for a fit that leaves less
    doubt: float = 1.5  # how far the rivals stray from the fit, in standard errors
    stalled: float = 0.001  # they end when two in a row gain less than this share
    outlier: float = 3.0  # an error beyond this many typical ones counts in proportion
    least_variance: float = 0.002  # of the usual one-step errors, as a share of all of them
    bend_evidence: float = 20.0  # what a hidden layer must gain, beyond the charge for its weights
    penalty: float = 6.0  # the first on the hidden layer's squared weights, over the rows
    gain: float = 0.03  # what a larger cell must gain
    affine_credit: float = 0.1  # what inputs that act linearly may lose
    integrator_credit: float = 0.7  # what an exact integrator may lose
    setback: float = 0.2  # what polishing on longer runs may lose
    adam_updates: int = 1500  # for the parts that Levenberg-Marquardt steps do not fit
    adam_horizon: int = 32


class RegulatorRecipe(NamedTuple):
    """Training a regulator, and what befalls it meanwhile. Shares are of the rollouts."""

    width: int = 32
    rows: int = 48
    learning_rate: float = 0.01
    haste: float = 3.0  # the network may change the integrator's speed by e to this power
    paces: int = 5  # a rollout lasts this many times the rig's pace,
    horizon: tuple[int, ...] = (60, 300)  # within these numbers of rows
    generations: int = 14  # of the search for a PID to start from
    attempts: int = 3  # designs that are tried while the margins are thin,
    softening: float = 1.6  # each for a rig that differs this many times more from its model
    strays: float = 0.001  # the mean distance past a limit that moves, as a share of the range
    retreat: float = 0.2  # an overshoot of up to this share of the span is met by aiming lower
    # Beyond where straying costs, as shares of a state's range: no gradient, and then no motion.
    fences: tuple[float, float] = (0.1, 1.0)
    steepest: float = 20.0  # slope of one rollout's cost that counts, across an action's range
    margin: float = 0.02  # the share of a state's range that is kept clear of a fixed limit,
    margin_noise: float = 3.0  # plus these deviations of its noise
    beyond: tuple[float, float] = (0.03, 1.0)  # set points pass the log by a share of its range:
    straight: float = 0.05  # this over the change in the gain's logarithm, within those two
    gain_error: float = 1.5  # the most that an action's gain is off by, as a factor
    unlogged: float = 0.5  # and beyond its logged range, by this share more
    load: float = 0.02  # the usual size of a load, as a share of an action's range
    lag: float = 0.05  # the most lag that is added, as a share of the rig's pace
    least_noise: float = 0.003  # added to each sensor, as a share of the state's span
    precise: float = 0.001  # with less noise than this share, that and the fine costs shrink too,
    finest: float = 0.2  # down to this share of themselves
    first_stride: float = 0.1  # the size of the first steps, on a rig that does not settle
    leaps: tuple[float, ...] = (100, 0.6, 0.4, 0.28, 0.2, 0.14)  # of its set points, that are tried
    shortening: float = 1.3  # and their factor, while the loop overshoots a limit
    mistimed: float = 0.3  # the share whose timing is off by up to a step either way
    late: float = 0.08  # the share that is a whole step late
    moving: float = 0.05  # the share that starts in the midst of the log's motion
    burdened: float = 0.3  # the share that starts with a load
    fresh: float = 0.3  # the share that starts with an empty memory
    sweeping: float = 0.35  # the share whose set points move all the time,
    sweeps: tuple[float, float] = (1.0, 8.0)  # with this many times the rig's pace between turns
    quiet: float = 0.25  # the share with nothing after the first step, so that slow tails are seen
    # Updates times the horizon, which keeps the running time about the same on any rig.
    steps: Mapping[str, int] = _by_method(gradient=150_000, cem=6_000, reinforce=60_000)
    # What an output of 1 does to an action, as a share of its range. Without the model's gradient,
    # steps in the weights are large or noisy, and must not undo the linear start.
    authority: Mapping[str, float] = _by_method(gradient=0.5, cem=0.05, reinforce=0.05)


class AheadRecipe(NamedTuple):
    """Training with schedules or a preview. Sizes are in a column's deviations."""

    effort: int = 2  # the multiple of a plain regulator's updates
    as_logged: float = 0.3  # the share of rollouts whose known columns are those of the log
    held: float = 0.1  # and the share in which they never change
    cuts: float = 3.0  # in the others, a schedule is pieced together at about this many places,
    tempo: float = 0.3  # played faster or slower by about this logarithm,
    shift: float = 0.3  # and each piece or disturbance is moved by about this,
    limit_shift: float = 0.04  # or a limit by this share of its state's range
    forecast_error: float = 0.7  # of a disturbance at the preview's end, at most
    short: float = 0.05  # the share whose preview is short or missing
    known_size: float = 2.0  # at which a known column begins to matter to the network,
    headroom_size: float = 0.5  # and the distance to a limit,
    reference_size: float = 2.0  # and a coming set point, in proportional bands for each pace
    plans: int = 16  # candidates in each of `iterations` at every step of `mpc`
    iterations: int = 2
    plan_horizon: tuple[int, int] = (20, 100)  # twice the pace, or the preview, within these rows
    plan_spread: float = 0.15  # of the first draws, as a share of an action's range


class CostRecipe(NamedTuple):
    """What a regulator pays. The unit is an error of a tracked state's whole span."""

    trespass: float = 35.0  # for passing a limit by a state's whole range
    outside: float = 16.0  # the same in each row, for a limit that moves
    stray: float = 2.0  # for leaving the data by as much,
    leeway: float = 0.15  # beyond this share of the range
    near: float = 0.03  # errors under this count extra, so that small steps are not ignored
    offset: float = 0.3  # for the mean error over the calm end of a rollout
    move: float = 0.001  # for moving an action across its range, for each row of the rig's pace,
    dearest_move: float = 0.04  # and at most
    chatter: float = 0.3  # for moves in the calm end,
    calm_move: float = 0.005  # beyond this share of the range in each step
    fine_error: float = 0.0005  # an error below this costs its square
    fine_move: float = 0.005  # and so does a move
    disagreement: float = 1.0  # for the members' variance about where a reward leads
    # For wanting an action beyond its bound, from where no other gradient calls it back.
    excess: tuple[float, float] = (0.05, 0.002)  # without set points, and with


class Recipe(NamedTuple):
    rounds: RoundsRecipe = RoundsRecipe()
    exploring: ExploringRecipe = ExploringRecipe()
    caution: CautionRecipe = CautionRecipe()
    model: ModelRecipe = ModelRecipe()
    policy: PolicyRecipe = PolicyRecipe()
    shaping: ShapingRecipe = ShapingRecipe()
    goal: GoalRecipe = GoalRecipe()
    search: SearchRecipe = SearchRecipe()
    table: TableRecipe = TableRecipe()
    log: LogRecipe = LogRecipe()
    regulator: RegulatorRecipe = RegulatorRecipe()
    ahead: AheadRecipe = AheadRecipe()
    cost: CostRecipe = CostRecipe()

    def to_json(self) -> dict[str, dict]:
        parts = {name: part._asdict() for name, part in self._asdict().items()}
        return json.loads(json.dumps(parts, default=dict))


RECIPE = Recipe()
