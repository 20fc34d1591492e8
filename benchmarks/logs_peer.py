"""jax-sysid on the public logs. It pins an old JAX, so it needs a virtual environment of its own.

    python benchmarks/logs.py FOLDER --logs tanks,disk,silverbox --arrays ARRAYS
    python benchmarks/logs_peer.py ARRAYS/*.npz

One setting serves all: a linear model of order 3, then 16 hidden units beside it.
"""

import sys
import time

import jax
import numpy as np
from jax_sysid.models import LinearModel, Model

ORDER, UNITS, STEPS = 3, 16, 1000


def state(x: jax.Array, u: jax.Array, params: list[jax.Array]) -> jax.Array:
    a, b, _, first, bias, last = params
    return a @ x + b @ u + last @ jax.nn.swish(first @ jax.numpy.hstack([x, u]) + bias)


def output(x: jax.Array, u: jax.Array, params: list[jax.Array]) -> jax.Array:
    return params[2] @ x


def fitted(model: Model, rows: np.ndarray) -> Model:
    model.loss(rho_x0=1e-4, rho_th=1e-4)
    model.optimization(adam_epochs=0, lbfgs_epochs=STEPS, iprint=-1)
    model.fit(rows[:, 1:], rows[:, :1])
    return model


def main() -> None:
    for path in sys.argv[1:]:
        training, test, given, per_file_unit = np.load(path).values()
        centre, unit, random = training.mean(0), training.std(0), np.random.default_rng(0)
        training, test, started = (
            (training - centre) / unit,
            (test - centre) / unit,
            time.process_time(),
        )
        linear = fitted(LinearModel(ORDER, 1, 1, feedthrough=False), training)
        model = Model(ORDER, 1, 1, state, output)
        hidden = (
            random.normal(0, 0.1, (UNITS, ORDER + 1)),
            np.zeros(UNITS),
            np.zeros((ORDER, UNITS)),
        )
        model.init(params=[*linear.ssdata()[:3], *hidden])
        fitted(model, training)
        seconds = time.process_time() - started
        first = model.learn_x0(test[:given, :1], test[:given, 1:], verbosity=False)
        misses = (model.predict(first, test[:, :1])[0] - test[:, 1:])[given:]
        error = per_file_unit * unit[1] * np.sqrt(np.mean(misses**2))
        print(f"{path}: RMSE {error:.3g}, {seconds:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
