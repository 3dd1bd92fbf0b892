"""Twins of Gymnasium's classic control tasks. A state is a tuple of `[B]` tensors in float32."""

# mypy: disable-error-code="attr-defined"

import math

import torch
from torch import Tensor

from alf_like.environments._twins import Twin

State = tuple[Tensor, ...]
Stepped = tuple[State, Tensor, Tensor]


def _around_zero(batch_size: int, *radii: float) -> State:
    """One uniform variable for each radius."""
    draws = 2 * torch.rand(len(radii), batch_size) - 1
    return tuple(draw * radius for draw, radius in zip(draws, radii))


def _wrapped(angle: Tensor) -> Tensor:
    """The same angle between -pi and pi."""
    return angle - math.tau * (angle / math.tau).round()


class CartPole(Twin):
    """Barto, Sutton and Anderson (1983), without friction, in Euler steps."""

    constants = (
        "gravity masspole total_mass length polemass_length force_mag tau x_threshold "
        "theta_threshold_radians _sutton_barto_reward"
    )

    def reset(self, batch_size: int) -> State:
        return _around_zero(batch_size, 0.05, 0.05, 0.05, 0.05)

    def step(self, state: State, action: Tensor) -> Stepped:
        place, speed, angle, spin = state
        sin, cos = angle.sin(), angle.cos()
        force = self.force_mag * (2 * action - 1)
        push = (force + self.polemass_length * spin**2 * sin) / self.total_mass
        inertia = self.length * (4 / 3 - self.masspole * cos**2 / self.total_mass)
        turning = (self.gravity * sin - cos * push) / inertia
        speeding = push - self.polemass_length * turning * cos / self.total_mass
        rates = (speed, speeding, spin, turning)
        state = tuple(value + self.tau * rate for value, rate in zip(state, rates))
        is_off, has_fallen = (
            state[0].abs() > self.x_threshold,
            state[2].abs() > self.theta_threshold_radians,
        )
        is_over = is_off | has_fallen
        reward = 0 - is_over.float() if self._sutton_barto_reward else torch.ones_like(place)
        return state, reward, is_over

    def observe(self, state: State) -> Tensor:
        return torch.stack(state, 1)


class MaskedCartPole(CartPole):
    def observe(self, state: State) -> Tensor:
        return torch.stack(state[::2], 1)


class Pendulum(Twin):
    """A rod that a weak motor has to swing up. The angle is 0 at the top."""

    constants = "g m l dt max_speed"

    def reset(self, batch_size: int) -> State:
        return _around_zero(batch_size, math.pi, 1.0)

    def step(self, state: State, action: Tensor) -> Stepped:
        (angle, spin), torque = state, action[:, 0]
        cost = _wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        turning = 1.5 * self.g / self.l * angle.sin() + 3 / (self.m * self.l**2) * torque
        spin = (spin + self.dt * turning).clamp(-self.max_speed, self.max_speed)
        angle = _wrapped(angle + self.dt * spin)  # Many turns would use up float32's digits.
        return (angle, spin), -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self, state: State) -> Tensor:
        angle, spin = state
        return torch.stack([angle.cos(), angle.sin(), spin], 1)


class _Car(Twin):
    """Moore (1990): a car in a valley, which has to swing to get out of it."""

    constants = "min_position max_position max_speed goal_position goal_velocity"

    def reset(self, batch_size: int) -> State:
        (offset,) = _around_zero(batch_size, 0.1)
        return offset - 0.5, torch.zeros(batch_size)

    def _drive(self, state: State, push: Tensor, gravity: float) -> tuple[State, Tensor]:
        place, speed = state
        speed = (speed + push - gravity * (3 * place).cos()).clamp(-self.max_speed, self.max_speed)
        place = (place + speed).clamp(self.min_position, self.max_position)
        speed = torch.where(place <= self.min_position, speed.clamp(min=0), speed)
        return (place, speed), (place >= self.goal_position) & (speed >= self.goal_velocity)

    def observe(self, state: State) -> Tensor:
        return torch.stack(state, 1)


class MountainCar(_Car):
    constants = f"{_Car.constants} force gravity"

    def step(self, state: State, action: Tensor) -> Stepped:
        state, has_arrived = self._drive(state, (action - 1) * self.force, self.gravity)
        return state, torch.full_like(state[0], -1), has_arrived


class ContinuousMountainCar(_Car):
    constants = f"{_Car.constants} power"

    def step(self, state: State, action: Tensor) -> Stepped:
        state, has_arrived = self._drive(state, action[:, 0] * self.power, 0.0025)
        return state, 100 * has_arrived - 0.1 * action[:, 0] ** 2, has_arrived


class Acrobot(Twin):
    """Two links with a motor at the elbow, as in Sutton and Barto (1998), in Runge-Kutta steps."""

    constants = (
        "dt LINK_LENGTH_1 LINK_MASS_1 LINK_MASS_2 LINK_COM_POS_1 LINK_COM_POS_2 LINK_MOI "
        "MAX_VEL_1 MAX_VEL_2"
    )

    def reset(self, batch_size: int) -> State:
        return _around_zero(batch_size, 0.1, 0.1, 0.1, 0.1)

    def _rates(self, state: State, torque: Tensor) -> State:
        """It solves `inertia @ accelerations = forces`, for the two joints."""
        shoulder, elbow, spin, elbow_spin = state
        mass, reach, centre = self.LINK_MASS_2, self.LINK_LENGTH_1, self.LINK_COM_POS_2
        coupling, swing = mass * reach * centre * elbow.cos(), mass * reach * centre * elbow.sin()
        lower = mass * centre**2 + self.LINK_MOI
        upper = self.LINK_MASS_1 * self.LINK_COM_POS_1**2 + self.LINK_MOI + mass * reach**2
        whole, shared = upper + lower + 2 * coupling, lower + coupling
        lower_weight = 9.8 * mass * centre * (shoulder + elbow).sin()
        weight = 9.8 * (self.LINK_MASS_1 * self.LINK_COM_POS_1 + mass * reach) * shoulder.sin()
        at_shoulder = swing * elbow_spin * (elbow_spin + 2 * spin) - weight - lower_weight
        at_elbow = torque - swing * spin**2 - lower_weight
        bending = (at_elbow - shared / whole * at_shoulder) / (lower - shared**2 / whole)
        return spin, elbow_spin, (at_shoulder - shared * bending) / whole, bending

    def step(self, state: State, action: Tensor) -> Stepped:
        torque = action - 1.0
        slopes = [self._rates(state, torque)]
        for share in (0.5, 0.5, 1.0):
            ahead = tuple(x + share * self.dt * rate for x, rate in zip(state, slopes[-1]))
            slopes.append(self._rates(ahead, torque))
        shoulder, elbow, spin, elbow_spin = (
            x + self.dt / 6 * (a + 2 * (b + c) + d) for x, a, b, c, d in zip(state, *slopes)
        )
        is_high = -shoulder.cos() - (shoulder + elbow).cos() > 1
        spin = spin.clamp(-self.MAX_VEL_1, self.MAX_VEL_1)
        elbow_spin = elbow_spin.clamp(-self.MAX_VEL_2, self.MAX_VEL_2)
        return (_wrapped(shoulder), _wrapped(elbow), spin, elbow_spin), is_high.float() - 1, is_high

    def observe(self, state: State) -> Tensor:
        shoulder, elbow, *spins = state
        return torch.stack([shoulder.cos(), shoulder.sin(), elbow.cos(), elbow.sin(), *spins], 1)
