"""Makes a winner's changes in one command, and in copies of the files that it names."""

from pathlib import Path

import yaml

from autotune.export.bundle import CONFIG_FILE, torchrun_options
from autotune.export.command.arguments import wanted_changes
from autotune.export.command.copies import Copies
from autotune.export.command.own_accelerate import IN_THE_DEEPSPEED_CONFIG, accelerate_changes
from autotune.export.command.own_config import tuned_config_text
from autotune.export.command.settings_text import changed_content
from autotune.export.command.shell_line import ShellLine, option_name
from autotune.export.command.sources import ACCELERATE_OPTIONS, Route, Sources
from autotune.export.command.steps import as_word, config_step, new_variables
from autotune.export.winner import Winner
from autotune.inputs.command.words import split_environment, split_launcher
from autotune.inputs.interpreter import PYTHON_NAME
from autotune.spec.data import Config
from autotune.spec.units import counted
from autotune.spec.workload import NO_LAUNCHER, WRAPPER, Script

_OPTIONS_FOR_RANKS = ("nproc_per_node", "num_gpus", "num_processes")
# What a launcher would set. Without it, DeepSpeed goes looking for MPI.
_AS_THE_ONLY_RANK = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",
}


class NotOnTheLine(Exception):
    """The line gets a word that must change from elsewhere, such as from an array."""


class LineEditor:
    """Changes one line. `ran` has its words as they ran, with any shell's variables filled in."""

    def __init__(self, winner: Winner, script: Script, line: ShellLine, ran: list[str], copies: Copies) -> None:
        self.steps: list[str] = []  # that are left to the user
        self.cautions: list[str] = []
        self._winner = winner
        self._script = script
        self._line = line
        self._ran = ran
        self._copies = copies
        self._sources = Sources(script, ran)
        self._in_file: Config = {}  # the changes to the file of arguments

    def edit(self) -> None:
        """Makes all changes, or raises `NotOnTheLine`."""
        winner, sources = self._winner, self._sources
        wanted = wanted_changes(winner.setup, sources, winner.best.knobs, winner.best.ds_config)
        self._point_at(
            self._copies.add(tuned_config_text(winner, sources.config_file), sources.config_file, CONFIG_FILE)
        )
        for name, value in (wanted.arguments | self._arguments_for_a_cpu()).items():
            self._set_argument(name, value)
        self.steps += wanted.in_code
        if sources.arguments_file and self._in_file:
            copy = self._copies.add_changed(sources.arguments_file, self._in_file)
            self._replace_file(sources.arguments_file.name, str(copy))
        self._start_the_ranks()
        for name, value in new_variables(self._script, winner.environment).items():
            self._line.set_variable(name, value)

    @property
    def _launchers_words(self) -> slice:
        """The words before the script. Its own options may have the same names as the launcher's."""
        return slice(self._line.position_of(self._script.launch.target) or 0)

    @property
    def _launchers_words_or_all(self) -> slice:
        """For an option that only a launcher has. The script may not be named on the line."""
        return slice(self._launchers_words.stop or None)

    @property
    def _scripts_words(self) -> slice:
        return slice(self._launchers_words.stop, None)

    def _point_at(self, config: Path) -> None:
        sources = self._sources
        if sources.route is Route.ARGUMENT:
            self._set_argument(sources.config_option or "deepspeed", str(config))
        elif sources.route is Route.ACCELERATE:
            self._point_accelerate_at(config)
        else:
            self.steps.append(config_step(self._script, sources, str(config)))

    def _point_accelerate_at(self, config: Path) -> None:
        own_file = self._sources.accelerate_file
        changes = accelerate_changes(self._winner, config, own_file.content() if own_file else {})
        if own_file:
            copy = self._copies.add_changed(own_file, changes)
        else:
            copy = self._copies.add(yaml.safe_dump(changed_content({}, changes)), None, "accelerate.yaml")
        launch = self._line.position_of("launch", "accelerate-launch", "accelerate.commands.launch")
        if launch is None:  # trl passes this on to Accelerate
            self._set_argument(ACCELERATE_OPTIONS[1], str(copy))
            return
        for name in (*IN_THE_DEEPSPEED_CONFIG, "deepspeed_config_file", "zero3_init_flag"):
            self._line.remove_option(name, self._launchers_words, is_switch=False)
        for name in ("use_deepspeed", "multi_gpu"):  # which would override the config's distributed_type
            self._line.remove_option(name, self._launchers_words, is_switch=True)
        if not self._line.set_option(ACCELERATE_OPTIONS[0], str(copy), self._launchers_words_or_all):
            self._line.insert(launch + 1, [f"--{ACCELERATE_OPTIONS[0]}", str(copy)])

    def _arguments_for_a_cpu(self) -> Config:
        """Trials on CPU ranks had this one set for them."""
        survey = self._script.survey
        needs_it = self._winner.setup.on_cpu and "use_cpu" in survey.options and "use_cpu" not in self._sources.stated
        return {"use_cpu": True} if needs_it else {}

    def _set_argument(self, name: str, value: object) -> None:
        if self._sources.is_in_the_file(name):
            self._in_file[name] = value
        elif not self._line.set_option(name, as_word(value), self._scripts_words):
            # It may come out of a variable. Of an option that is given twice, the last counts.
            has_no_dashes = any(word.startswith(f"{name}=") for word in self._ran)
            words = [f"{name}={as_word(value)}"] if has_no_dashes else [f"--{name}", as_word(value)]
            self._line.insert(len(self._line.values), words)

    def _replace_file(self, name: str, copy: str) -> None:
        word = next(word for word in self._ran if word == name or word.endswith(f"={name}"))
        position = self._line.position_of(word) or self._position_of_variable(word)
        option = f"{word.partition('=')[0]}=" if option_name(word) else ""
        self._line.replace(position, option + copy)

    def _position_of_variable(self, word: str) -> int:
        """Finds the variable that stands between the same two words as `word` did."""
        ran = [*self._ran, ""]
        before, after = ran[ran.index(word) - 1], ran[ran.index(word) + 1]
        values = [*self._line.values, ""]
        for position in range(1, len(values) - 1):
            is_between = Path(values[position - 1]).name == Path(before).name and values[position + 1] == after
            if is_between and "$" in values[position]:
                return position
        raise NotOnTheLine

    def _start_the_ranks(self) -> None:
        """DeepSpeed needs a launcher, and the config holds only for the number of ranks that the trials had."""
        winner, launch, line = self._winner, self._script.launch, self._line
        ranks = winner.setup.dims.ranks
        _, words = split_environment(self._ran)
        runs_the_script = words[-len(launch.arguments) - 1 :] == [launch.target, *launch.arguments]
        is_own_code = launch.is_module or launch.target.endswith(".py")  # and not a framework's program
        recipe = self._script.survey.recipe
        if split_launcher(words)[0] == NO_LAUNCHER and runs_the_script and is_own_code:
            self._put_torchrun_first()
        elif launch.gpus == ranks and not self._trains_without_a_launcher():
            return
        elif recipe in ("llama-factory", "swift") and split_launcher(words)[0] in (NO_LAUNCHER, WRAPPER):
            line.set_variable("NPROC_PER_NODE", str(winner.setup.ranks_per_node))
            if recipe == "llama-factory":
                line.set_variable("FORCE_TORCHRUN", "1")
        elif ranks == 1 and self._trains_without_a_launcher():
            for name, value in _AS_THE_ONLY_RANK.items():
                line.set_variable(name, value)
        elif not (winner.nodes == 1 and self._set_number_of_ranks(ranks)):
            self.cautions.append(f"The config is for {counted(ranks, 'rank')}. Your command must start as many.")

    def _trains_without_a_launcher(self) -> bool:
        caught = self._script.origin.caught_words if self._script.origin else []
        return bool(caught) and split_launcher(caught)[0] == NO_LAUNCHER and self._script.launch.gpus == 1

    def _set_number_of_ranks(self, ranks: int) -> bool:
        return any(self._line.set_option(name, str(ranks), self._launchers_words_or_all) for name in _OPTIONS_FOR_RANKS)

    def _put_torchrun_first(self) -> None:
        launch, line = self._script.launch, self._line
        position = line.position_of(launch.target)
        if position is None:
            raise NotOnTheLine
        if launch.is_module:
            position -= 1
            line.replace(position, "-m")  # which torchrun takes too, but not joined to others as in -um
        has_python = any(PYTHON_NAME.fullmatch(Path(word).name) or "$" in word for word in line.values[:position])
        torchrun = ["-m", "torch.distributed.run"] if has_python else ["torchrun"]
        line.insert(position, [*torchrun, *torchrun_options(self._winner)])
