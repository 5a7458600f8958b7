//! A deterministic simulator: the real leader, gateway and agent over a fake network, clock, store and supervisor.
//!
//! A [`World`] is stepped by one seeded generator, so one seed replays one history. [`simulate`] fills a world with
//! random work and faults. Directed tests script one instead. Either way, [`World::finish`] lets it settle and runs
//! the checkers. The drivers here mirror the real ones, and decide nothing themselves.

#[macro_use]
mod context;

mod audit;
mod calls;
mod chaos;
mod clients;
mod clock;
mod controller;
mod faults;
mod hazards;
mod leader_driver;
mod logins;
mod machine;
mod network;
mod notifiers;
pub mod poison;
mod program;
mod reactions;
mod sabotage;
mod script;
mod sequels;
mod store;
mod supervisor;
mod versions;
mod workload;
mod world;

pub use audit::SimResult;
pub use calls::{Answer, Call};
pub use context::Setup;
pub use logins::audit_logins;
pub use network::Node;
pub use program::Program;
pub use sabotage::Sabotage;
pub use sequels::Sequel;
pub use versions::FEATURE;
pub use workload::logins::issuer;
pub use world::World;

/// Milliseconds of true time, which no simulated process can read.
pub type Ms = u64;

pub const SECOND: Ms = 1_000;
/// The TTL of a controller's registration.
pub const TTL: Ms = 3 * SECOND;

/// How long work and faults keep coming in a random history.
const BUSY: Ms = 50 * SECOND;

/// Runs the random history of a seed. With `trace` it prints what happens.
pub fn simulate(seed: u64, trace: bool) -> SimResult {
    let mut rng = fastrand::Rng::with_seed(!seed);
    let (controllers, hosts) = ([1, 2, 3, 3, 3][rng.usize(..5)], rng.usize(2..=5));
    let is_mixed = rng.u8(..4) == 0;
    let mut world = World::new(Setup {
        seed,
        trace,
        controllers,
        hosts,
        older_controllers: (0..controllers).filter(|_| is_mixed && rng.bool()).collect(),
        older_hosts: (0..hosts).filter(|_| is_mixed && rng.bool()).collect(),
        slots: rng.u32(1..=3),
        lease: [6, 10, 10][rng.usize(..3)] * SECOND,
        rough: true,
        ..Setup::default()
    });
    workload::plan(&mut world, &mut rng, BUSY);
    hazards::plan(&mut world, &mut rng, BUSY);
    chaos::plan(&mut world, &mut rng, BUSY);
    notifiers::plan(&mut world, &mut rng, BUSY);
    workload::logins::plan(&mut world, &mut rng, BUSY);
    world.pass(BUSY);
    world.finish()
}
