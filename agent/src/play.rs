//! How the job of a `playbook` step is handed to the `leasehand` on its `PATH`, which runs Ansible.
//!
//! The job's process puts the project and an [`Order`] into a private folder, and becomes `leasehand run-play FOLDER`.
//! The identity comes in variables. The two programs may be of different releases, so the order has a format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub const COMMAND: &str = "run-play";
pub const FORMAT: u32 = 1;
pub const ORDER_FILE: &str = "order.json";
pub const PROJECT_FOLDER: &str = "project";

pub const KEY_VARIABLE: &str = "LEASEHAND_PLAY_KEY";
pub const CERTIFICATE_VARIABLE: &str = "LEASEHAND_PLAY_CERTIFICATE";
pub const AUTHORITIES_VARIABLE: &str = "LEASEHAND_PLAY_AUTHORITIES";
pub const CONTROLLERS_VARIABLE: &str = "LEASEHAND_PLAY_CONTROLLERS";

/// What to run. The fields are those of [`Playbook`](leasehand_model::Playbook), and the hosts that it is limited to.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Order {
    pub format: u32,
    pub file: String,
    pub inventory: String,
    pub vars: BTreeMap<String, String>,
    pub tags: Vec<String>,
    pub check: bool,
    pub diff: bool,
    pub hosts: Vec<String>,
}
