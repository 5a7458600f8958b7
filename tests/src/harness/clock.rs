//! A wall clock that a test sets, for processes that it starts. Monotonic clocks stay true.

use std::fs;
use std::path::PathBuf;

use super::{Launch, Sandbox};

/// An offset from the real time, applied through libfaketime.
pub struct FakeClock {
    library: PathBuf,
    file: String,
}

impl FakeClock {
    /// A clock that is `seconds` ahead, or `None` if libfaketime is not installed.
    pub fn new(sandbox: &Sandbox, name: &str, seconds: i64) -> Option<FakeClock> {
        let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let places = [&multiarch, "/usr/lib64", "/usr/lib", "/usr/local/lib"];
        let mut libraries = places.iter().map(|dir| PathBuf::from(dir).join("faketime/libfaketimeMT.so.1"));
        let clock = FakeClock { library: libraries.find(|path| path.exists())?, file: sandbox.path(name) };
        clock.set(seconds);
        Some(clock)
    }

    /// Steps the clock to a new offset.
    pub fn set(&self, seconds: i64) {
        let draft = format!("{}.new", self.file);
        fs::write(&draft, format!("{seconds:+}\n")).unwrap();
        fs::rename(draft, &self.file).unwrap();
    }

    /// Makes a process read this clock.
    pub fn apply(&self, launch: Launch) -> Launch {
        launch
            .env("LD_PRELOAD", &self.library)
            .env("FAKETIME_TIMESTAMP_FILE", &self.file)
            .env("FAKETIME_NO_CACHE", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
            .env("NO_FAKE_STAT", "1")
    }
}
