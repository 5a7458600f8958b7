//! What every command is given: the global options, the console, and the way to a controller.

use std::cell::OnceCell;
use std::fmt::Display;
use std::path::PathBuf;

use clap::ValueHint;
use leasehand_client::{Client, ClientBuilder};
use serde_json::Value;

use crate::console::{Console, Table, Tone};
use crate::exit::Failure;
use crate::json;

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Your identity [default: $LEASEHAND_PROFILE, then ~/.config/leasehand, then a running `dev`]
    #[arg(long, global = true, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub profile: Option<PathBuf>,
    /// Controllers to try first [default: $LEASEHAND_CONTROLLER, then the profile's]
    #[arg(long, global = true, value_name = "ADDR,...", value_delimiter = ',')]
    pub controller: Vec<String>,
    /// An HTTP proxy to dial through, `env` for $HTTPS_PROXY and $NO_PROXY, or `none` [default: $LEASEHAND_PROXY]
    #[arg(long, global = true, value_name = "URL")]
    pub proxy: Option<String>,
    /// Print JSON on standard output, errors included
    #[arg(long, global = true)]
    pub json: bool,
}

/// What a command runs with. `main` makes one, and writes out whatever is left in the console after the command
/// returns.
///
/// A command prints only through this, and reaches a controller through [`Context::connect`], so that it also works
/// after `dev`, which sets `local` and `local_profile` before running it.
pub struct Context {
    pub console: Console,
    pub json: bool,
    pub global: Global,
    /// The connection to `dev`'s own cluster, which takes the place of any other.
    pub local: OnceCell<Client>,
    /// The profile of that cluster, for the programs that a command starts.
    pub local_profile: OnceCell<PathBuf>,
}

impl Context {
    pub fn new(global: Global, streams_json: bool) -> Context {
        Context {
            console: Console::detect(),
            json: global.json || streams_json,
            global,
            local: Default::default(),
            local_profile: Default::default(),
        }
    }

    pub async fn connect(&self) -> Result<Client, Failure> {
        if let Some(client) = self.local.get() {
            return Ok(client.clone());
        }
        let client = self.builder().connect().await?;
        if let Some(warning) = client.key_exposure() {
            self.console.note(Tone::Warning, warning);
        }
        Ok(client)
    }

    pub fn builder(&self) -> ClientBuilder {
        let mut builder = Client::builder().prefer(&self.global.controller);
        if let Some(proxy) = &self.global.proxy {
            builder = builder.proxy(proxy);
        }
        match &self.global.profile {
            Some(dir) => builder.profile(dir),
            None => builder,
        }
    }

    /// Prints the result of a command that has one line to say.
    pub fn answer(&self, json: &Value, text: impl Display) {
        if self.json { json::print(&self.console, json) } else { self.console.say(text) }
    }

    /// Prints a listing, as an array or as a table.
    pub fn list<T>(&self, items: &[T], json: fn(&T) -> Value, table: fn(&[T]) -> Table, when_empty: &str) {
        if self.json {
            json::print_list(&self.console, items, json);
        } else {
            table(items).print(&self.console, when_empty);
        }
    }
}
