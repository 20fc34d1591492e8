import gymnasium
import imageio.v2 as imageio
import numpy as np
import pytest

import modelgrad as mg
from modelgrad.envs.point_mass import PointMass


class Painted(PointMass):
    """Shows its position on the first axis as a shade of grey."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode, self.frames = render_mode, 0

    def render(self):
        self.frames += 1
        picture = np.full((33, 47, 3), shade(self.position[0]), np.uint8)
        picture[0, 0] = self.frames  # a GIF merges frames that are alike
        return picture


def shade(position):
    return np.round(128 + 60 * position)


gymnasium.register("Painted-v0", Painted, max_episode_steps=8)


@pytest.fixture(scope="module")
def agent():
    return mg.train("Painted-v0", method="cem", steps=20)


@pytest.mark.parametrize("name", ["film.mp4", "film.gif"])
@pytest.mark.parametrize("as_object", [False, True])
def test_the_film_is_the_first_of_the_evaluated_episodes(agent, tmp_path, name, as_object):
    env = gymnasium.make("Painted-v0", render_mode="rgb_array") if as_object else None
    result = mg.evaluate(agent, env, episodes=3, video=tmp_path / name)
    assert result.returns == pytest.approx(mg.evaluate(agent, episodes=3).returns)
    filmed = [frame[16, 24, 0] for frame in imageio.mimread(tmp_path / name)]
    assert filmed == pytest.approx(shade(result.data.states[:9, 0]), abs=3)


def test_a_gymnasium_environment_is_filmed(tmp_path):
    agent = mg.train("Pendulum-v1", method="cem", steps=20)
    mg.evaluate(agent, episodes=1, max_steps=3, video=tmp_path / "film.mp4")
    assert np.shape(imageio.mimread(tmp_path / "film.mp4")) == (4, 500, 500, 3)


@pytest.mark.parametrize(
    ("env", "name", "said"),
    [
        ("modelgrad/PointMass-v0", "film.mp4", "cannot render 'rgb_array'"),
        (Painted(), "film.mp4", "with render_mode='rgb_array'"),
        ("Painted-v0", "film.txt", r"ends in \.mp4 or \.gif"),
    ],
)
def test_what_cannot_be_filmed_is_refused(agent, tmp_path, env, name, said):
    with pytest.raises(mg.InputError, match=said):
        mg.evaluate(agent, env, video=tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["film.mp4", "film.gif"])
def test_a_renderer_that_fails_leaves_no_file(agent, tmp_path, monkeypatch, name):
    def render(self):
        raise RuntimeError("no screen")

    monkeypatch.setattr(Painted, "render", render)
    with pytest.raises(mg.InputError, match="cannot render here: no screen"):
        mg.evaluate(agent, video=tmp_path / name)
    assert not list(tmp_path.iterdir())
