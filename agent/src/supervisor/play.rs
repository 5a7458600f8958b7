//! Sets up the folder of a playbook's job, in the supervisor's child, which by now has only the rights of the job's user.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use leasehand_model::exhaustive::{Exhaustive, Twin};
use leasehand_model::link::Play;
use leasehand_model::{FileSync, Playbook, Source};

use super::transfer::{self, TransferError};
use crate::play::{COMMAND, FORMAT, ORDER_FILE, Order, PROJECT_FOLDER};

/// What `leasehand` will look for. If that is missing, the job fails before its project is sent, and says why.
pub const ANSIBLE: &str = "ansible-playbook";

/// Returns the words that run the playbook. `job_dir` is removed when the job ends, however that is.
pub fn prepare(Play { playbook, hosts }: &Play, job_dir: &Path) -> Result<Vec<String>, TransferError> {
    let Twin::<Playbook> { project, file, inventory, vars, tags, check, diff, artifact: _ } =
        playbook.clone().into_twin();
    let dir = job_dir.join("play");
    let order = Order {
        format: FORMAT,
        file,
        inventory,
        vars,
        tags,
        check,
        diff,
        hosts: hosts.iter().map(ToString::to_string).collect(),
    };
    let write_order = || {
        DirBuilder::new().mode(0o700).create(&dir)?;
        fs::write(dir.join(ORDER_FILE), serde_json::to_vec(&order)?)
    };
    write_order().map_err(TransferError::Play)?;

    let (mut sync, mut source) = (FileSync::default(), Source::default());
    source.tree = project.unwrap_or_default();
    sync.sources = vec![source];
    sync.dest = format!("{}/{PROJECT_FOLDER}/", dir.display());
    transfer::sync_quietly(&sync)?;
    // Until here, standard input was the socket through which the files came.
    File::open("/dev/null").and_then(|null| Ok(rustix::stdio::dup2_stdin(null)?)).map_err(TransferError::Play)?;
    Ok(vec!["leasehand".into(), COMMAND.into(), dir.display().to_string()])
}

/// A secret as it stands in a playbook's results, which are JSON with a result's JSON as text inside.
pub fn escaped_forms(secret: &[u8]) -> [Vec<u8>; 2] {
    let escape = |text: &[u8]| {
        let quote = |line: &str| serde_json::Value::from(line).to_string();
        let lines = String::from_utf8_lossy(text).lines().map(quote).collect::<Vec<_>>();
        Vec::from_iter(lines.iter().map(|line| &line[1..line.len() - 1])).join("\n").into_bytes()
    };
    let once = escape(secret);
    [escape(&once), once]
}
