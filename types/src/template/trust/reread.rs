//! The ways in which shell code may read a word again, beyond those that count for an event's text.
//!
//! Quotes are gone by the second reading, so a caller's text must be plain there. Bash even runs the `$( )` in the
//! subscript of a variable's name, such as `a[$(id)]`, wherever it takes a name or evaluates arithmetic.

use super::programs::{base_name, is_among, is_assignment};

/// Programs that parse their arguments or their input again, or keep them for a shell.
const REREADERS: &str = ". alias at batch compgen crontab parallel screen script sg tmux xargs";
/// Built-in commands whose arguments are names of variables. With an option, the first two may evaluate a value too.
const DECLARERS: &str = "local readonly";
const NAME_TAKERS: &str = "export getopts mapfile read readarray unset wait";
/// Those that take a name after `-v`.
const OPTIONAL_NAME_TAKERS: &str = "[ printf test";

/// What the program of one simple command does with its words.
#[derive(Default)]
pub struct Reader {
    program: String,
    takes_names: bool,
}

impl Reader {
    /// Takes the command's next word. Returns whether any value in the script may be read again because of it.
    pub fn push(&mut self, word: &str, is_program: bool) -> bool {
        if is_program && !is_assignment(word) {
            base_name(word).clone_into(&mut self.program);
            self.takes_names = is_among(word, DECLARERS) || is_among(word, NAME_TAKERS);
            // A program that a variable names may be a shell.
            return is_among(&self.program, REREADERS) || self.program.starts_with('$');
        }
        self.takes_names |= word == "-v" && is_among(&self.program, OPTIONAL_NAME_TAKERS);
        match &*self.program {
            "env" => word.starts_with("-S") || word.starts_with("--split-string"),
            program => word.starts_with('-') && is_among(program, DECLARERS),
        }
    }

    pub fn has_program(&self) -> bool {
        !self.program.is_empty()
    }

    /// Whether what follows this start of a word may be taken for a variable's name.
    pub fn takes_name(&self, start: &str) -> bool {
        self.takes_names && !is_assignment(start)
    }
}
