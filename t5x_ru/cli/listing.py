"""`t5x-ru list`"""

import argparse

from t5x_ru.cli.arguments import Commands, add_command, add_modules
from t5x_ru.errors import require_choice
from t5x_ru.training.packaged_configs import CONFIG_FOLDER, packaged_configs


def register(commands: Commands) -> None:
    parser = add_command(commands, "list", "list the packaged gin files and the registered tasks", run)
    parser.add_argument("--show", metavar="FILE", help="print a packaged gin file instead")
    add_modules(parser)


def run(options: argparse.Namespace) -> None:
    configs = packaged_configs()
    if options.show is not None:
        require_choice("--show", options.show, configs)
        print((CONFIG_FOLDER / options.show).read_text(encoding="utf-8"), end="")
        return
    from t5x_ru.data.sources import load_tasks
    from t5x_ru.data.task_names import TASK_NAMES

    print("Gin files, for --gin_file:")
    for name, purpose in configs.items():
        print(f"  {name:35} {purpose}")
    print("Tasks, for --task:")
    for name in load_tasks(options.module_import).task_names() if options.module_import else TASK_NAMES:
        print(f"  {name}")
