"""Prints, as JSON, what cloud-init makes of the NoCloud seeds in the folders that are named.

Only its parsing and merging run, inside each folder. No datasource is probed and no module is run.
"""

import copy
import json
import logging
import logging.handlers
import sys
from pathlib import Path
from typing import Any

from cloudinit import helpers, settings, stages
from cloudinit.config.modules import Modules
from cloudinit.distros import ug_util
from cloudinit.sources.DataSourceNoCloud import DataSourceNoCloud

Config = dict[str, Any]


class Guest(stages.Init):
    """Has its settings and state in one folder, and reads none of this machine's."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        paths = {"cloud_dir": str(root / "cloud"), "run_dir": str(root / "run")}
        system = {"distro": "debian", "default_user": {"name": "debian"}, "paths": paths}
        self.image: Config = {**settings.CFG_BUILTIN, "users": ["default"], "system_info": system}

    def _read_cfg(self, extra_fns: object) -> Config:
        paths = helpers.Paths(self.image["system_info"]["paths"], self.datasource)
        return helpers.ConfigMerger(paths, self.datasource, base_cfg=copy.deepcopy(self.image)).cfg


def first_boot(root: Path) -> Config:
    log = logging.handlers.BufferingHandler(capacity=1000)
    log.setLevel(logging.WARNING)
    logging.getLogger().handlers = [log]

    guest = Guest(root)
    seed = DataSourceNoCloud(guest.cfg, guest.distro, guest.paths)
    seed.metadata = {"instance-id": "i-1"}
    seed.userdata_raw = (root / "user-data").read_bytes()
    seed.vendordata_raw = (root / "vendor-data").read_bytes()
    guest.datasource = seed
    guest._reset()
    for folder in ["cloud/data", "run"]:
        (root / folder).mkdir(parents=True)
    facts = json.dumps({"v1": {"instance_id": "i-1"}})
    Path(guest.paths.get_runpath("instance_data_sensitive")).write_text(facts)
    guest.instancify()
    guest.update()
    guest.consume_data()
    warnings = [record.getMessage() for record in log.buffer]

    config = Modules(guest).cfg
    users, _ = ug_util.normalize_users_groups(copy.deepcopy(config), guest.distro)
    # cloud-init runs what is directly in these folders.
    folders = [root / "cloud/instance" / name for name in ["scripts/vendor", "boothooks"]]
    files = [file for folder in folders for file in sorted(folder.glob("*")) if file.is_file()]
    scripts = [file.read_text(encoding="utf-8") for file in files]
    return {"config": config, "users": users, "scripts": scripts, "warnings": warnings}


print(json.dumps([first_boot(Path(folder)) for folder in sys.argv[1:]]))
