//! The step that runs an Ansible playbook.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use serde_json::Value as Json;

use crate::admission::{clipped, ensure};
use crate::limits::{MAX_PLAYBOOK_PATH_BYTES, MAX_PLAYBOOK_TAGS, MAX_PLAYBOOK_VARS};
use crate::{Action, Refusal, Step, Upload};

exhaustive! {
    /// An Ansible playbook. It runs once for each batch, against that batch's hosts, on one of the hosts that its step's
    /// `hosts` names: the *runner*.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Playbook {
        /// The folder with the playbook and all that it needs: the [`tree`](crate::Source::tree) of a source.
        pub project: Option<Upload>,
        /// The name of an artifact that an earlier step has saved, in place of `project`.
        pub artifact: String,
        /// The playbook's path in the project.
        pub file: String,
        /// The path of an inventory in the project, or empty. The run's hosts are added to it.
        pub inventory: String,
        /// Extra variables, each as JSON text. Ansible expands none of them.
        pub vars: BTreeMap<String, String>,
        /// Run only the tasks with these tags.
        pub tags: Vec<String>,
        /// Say what would change, and change nothing.
        pub check: bool,
        /// Show how each file changes.
        pub diff: bool,
    }
}

impl Playbook {
    /// The variable among a step's [`secrets`](Step::secrets) that holds the password of the project's vault.
    pub const VAULT_PASSWORD: &str = "ANSIBLE_VAULT_PASSWORD";

    /// Checks what reaches Ansible. It is checked again once its templates are expanded.
    pub(crate) fn check_launch(&self) -> Result<(), Refusal> {
        let Playbook { file, inventory, vars, tags, project: _, artifact: _, check: _, diff: _ } = self;
        ensure(!file.trim().is_empty(), || "a playbook needs a `file`, such as site.yml".into())?;
        check_path("file", file)?;
        check_path("inventory", inventory)?;
        ensure(tags.len() <= MAX_PLAYBOOK_TAGS, || format!("a playbook may have {MAX_PLAYBOOK_TAGS} tags"))?;
        // To Ansible no tag at all means every task.
        ensure(tags.iter().all(|tag| tag.contains(char::is_alphanumeric) && !tag.contains('\0')), || {
            "a tag needs a letter or a digit, and no NUL byte; `all` takes every task".into()
        })?;
        ensure(vars.len() <= MAX_PLAYBOOK_VARS, || format!("a playbook may have {MAX_PLAYBOOK_VARS} `vars`"))?;
        vars.iter().try_for_each(|(name, text)| {
            let is_word = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            let fault = |problem: &str| Refusal::invalid(format!("vars: {:?} {problem}", clipped(name, 60)));
            if !is_word || !name.starts_with(|c: char| !c.is_ascii_digit()) || is_order(name) {
                return Err(fault("cannot name a variable; use letters, digits and `_`"));
            }
            match serde_json::from_str(text) {
                Ok(value) if has_order(&value) => {
                    Err(fault("has a key that Ansible would act on, and not take as data"))
                }
                Ok(_) => Ok(()),
                Err(_) => Err(fault("is not JSON text")),
            }
        })
    }
}

impl Step {
    /// Runs a playbook on one of the hosts that the target `runner` matches.
    pub fn playbook(playbook: Playbook, runner: impl Into<String>) -> Step {
        Step { action: Action::Playbook(Box::new(playbook)), hosts: runner.into(), ..Default::default() }
    }

    #[doc(hidden)]
    pub fn is_playbook(&self) -> bool {
        matches!(self.action, Action::Playbook(_))
    }

    /// Checks the parts of a playbook's step that are no templates.
    pub(crate) fn check_playbook(&self, playbook: &Playbook) -> Result<(), Refusal> {
        ensure(playbook.project.is_some() == playbook.artifact.is_empty(), || {
            "a playbook needs either a `project` or an `artifact`".into()
        })?;
        ensure(!self.hosts.is_empty(), || "a playbook needs a `runner`, such as pool=ops".into())?;
        let is_looped = !self.items.is_empty() || !self.items_from.is_empty();
        ensure(!is_looped && !self.any && self.delegate.is_empty(), || {
            "a playbook runs once for each batch, on its `runner`, so it cannot have `loop`, `any` or `delegate`".into()
        })?;
        ensure(self.stdin.is_none() && self.cwd.is_empty(), || {
            "a playbook runs in its project and reads no input, so it cannot have `cwd` or `stdin`".into()
        })
    }
}

fn check_path(key: &str, path: &str) -> Result<(), Refusal> {
    let is_inside = Path::new(path).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure(is_inside && path.len() <= MAX_PLAYBOOK_PATH_BYTES && !path.contains('\0'), || {
        format!("{key}: {:?} is not a path inside the project; leave out `..` and a leading `/`", clipped(path, 80))
    })
}

/// Text can be marked as data, and a key cannot. Ansible's JSON reader obeys some keys, and a filter such as
/// `dict2items` makes a key into text that it may then expand.
fn is_order(key: &str) -> bool {
    key.starts_with("__ansible_") || ["{{", "{%", "{#"].iter().any(|tag| key.contains(tag))
}

fn has_order(value: &Json) -> bool {
    match value {
        Json::Object(entries) => entries.iter().any(|(key, value)| is_order(key) || has_order(value)),
        Json::Array(items) => items.iter().any(has_order),
        Json::Null | Json::Bool(_) | Json::Number(_) | Json::String(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_ansible_would_not_take_as_data_or_find_in_the_project_is_refused() {
        let good = Playbook { file: "./plays/site.yml".into(), tags: vec!["web".into()], ..Default::default() };
        let with_var = |name: &str, text: &str| Playbook { vars: [(name.into(), text.into())].into(), ..good.clone() };
        assert_eq!(with_var("_a1", r#"{"b": ["{{ 1 }}"]}"#).check_launch(), Ok(()));
        for (playbook, cause) in [
            (Playbook { file: "/etc/site.yml".into(), ..good.clone() }, "file: "),
            (Playbook { inventory: "a/../../hosts".into(), ..good.clone() }, "inventory: "),
            (Playbook { tags: vec![" ,".into()], ..good.clone() }, "a tag needs"),
            (with_var("1a", "1"), "cannot name"),
            (with_var("", "1"), "cannot name"),
            (with_var("a", "text"), "not JSON"),
            (with_var("a", r#"[{"__ansible_vault": "x"}]"#), "would act on"),
            (with_var("a", r#"{"b": {"{{ 1 }}": 2}}"#), "would act on"),
        ] {
            assert!(playbook.check_launch().unwrap_err().message.contains(cause), "{playbook:?}");
        }
    }
}
