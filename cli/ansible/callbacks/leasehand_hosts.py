"""Keeps Ansible's idea of a host and the fleet's the same, where only Ansible knows the whole inventory.

An inventory often gives a host an address, and Ansible then calls `ssh` with that. The mesh knows only names, and what
a host says of its own addresses cannot be trusted. So this leaves a link for each address, which `leasehand ssh` reads.
"""

from __future__ import annotations

import ipaddress
import json
import os
import re
import subprocess
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ansible import context
from ansible.errors import AnsibleError
from ansible.plugins.callback import CallbackBase

if TYPE_CHECKING:
    from ansible.playbook.play import Play
    from ansible.vars.hostvars import HostVarsVars

DOCUMENTATION = """
name: leasehand_hosts
type: aggregate
short_description: Tells the mesh which host an address stands for
description: Set up by Leasehand for the Ansible that it starts.
"""

ADDRESS_VARIABLES = {"ansible_host", "ansible_ssh_host"}
EXIT_ERROR = 1


class CallbackModule(CallbackBase):
    CALLBACK_VERSION = 2.0
    CALLBACK_TYPE = "aggregate"
    CALLBACK_NAME = "leasehand_hosts"
    CALLBACK_NEEDS_ENABLED = False

    def __init__(self) -> None:
        super().__init__()
        self.home = Path(os.environ["LEASEHAND_ANSIBLE_DIR"])
        self.seen: set[str] = set()
        self.names: defaultdict[str, set[str]] = defaultdict(set)

    def v2_playbook_on_play_start(self, play: Play) -> None:
        variables = play.get_variable_manager().get_vars(play=play)
        hostvars, groups = variables["hostvars"], variables["groups"]
        self.refuse_stand_ins(play, set(groups) & set(groups.get("leasehand", ())))
        for name in set(groups["all"]) - self.seen:
            self.seen.add(name)
            try:
                self.note_addresses(name, hostvars[name])
            except AnsibleError:
                # Its address is a template that cannot be expanded yet, which its first task will report.
                continue

    def refuse_stand_ins(self, play: Play, ambiguous: set[str]) -> None:
        """Ansible takes a name for the host if there is one, and a host of the fleet chooses its own name."""
        named = ambiguous & set(re.split(r"[^\w.-]+", f"{play.hosts} {context.CLIARGS.get('subset')}"))
        if named:
            self._display.error(f"the fleet has a host named like the group {min(named)}; rename one of the two")
            # Ansible turns an ordinary exception of a callback into a warning, and goes on.
            raise SystemExit(EXIT_ERROR)

    def note_addresses(self, name: str, variables: HostVarsVars) -> None:
        addresses = {str(variables[key]) for key in ADDRESS_VARIABLES if key in variables} - {name}
        if not addresses or name.lower() not in self.fleet:
            return
        port = variables.get("ansible_port", variables.get("ansible_ssh_port", ""))
        for address in addresses:
            if "/" not in address and (is_numeric(address) or address.lower() not in self.fleet):
                self.link(f"{address}:{port}", name)

    def link(self, destination: str, name: str) -> None:
        """A destination that several hosts share leads to all their names, which `leasehand ssh` refuses."""
        self.names[destination].add(name)
        path = self.home / "addresses" / destination
        path.unlink(missing_ok=True)
        path.symlink_to(",".join(sorted(self.names[destination])[:3]))

    @cached_property
    def fleet(self) -> set[str]:
        listing = subprocess.run([self.home / "bin/leasehand-inventory"], capture_output=True, check=True).stdout
        return set(json.loads(listing)["leasehand"]["hosts"])


def is_numeric(address: str) -> bool:
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return False
    return True
