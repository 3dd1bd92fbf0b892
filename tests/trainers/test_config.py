import dataclasses

import pytest

from alf_like import ConfigError
from alf_like.algorithms import PPOAlgorithm
from alf_like.trainers import TrainerConfig


def test_every_setting_is_checked_whichever_part_declares_it():
    for field in dataclasses.fields(TrainerConfig):
        if field.name not in ("root_dir", "demonstrations"):  # These are checked as they are read.
            with pytest.raises(ConfigError, match=rf"TrainerConfig\.{field.name} must be"):
                TrainerConfig(**{"algorithm_ctor": PPOAlgorithm, field.name: 1j})


def test_a_subclass_may_add_fields_with_metadata_of_its_own():
    @dataclasses.dataclass(kw_only=True)
    class Noted(TrainerConfig):
        note: str = dataclasses.field(default="none", metadata={"help": "For the log."})

    assert Noted(algorithm_ctor=PPOAlgorithm).note == "none"
