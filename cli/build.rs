//! Sets `cfg(server)` if this build carries the controller and the agent.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(server)");
    if env::var_os("CARGO_FEATURE_SERVER").is_some() && env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-cfg=server");
    }
}
