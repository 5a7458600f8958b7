#!/bin/sh
# Usage: patch.sh UPGRADE_COMMAND REBOOT_FLAG. Tells later steps whether the host needs a reboot.
set -eu
sh -c "$1"
if [ -e "$2" ]; then reboot=true; else reboot=false; fi
echo "reboot=$reboot" >> "$LEASEHAND_OUTPUT"
