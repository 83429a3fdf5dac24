//! Rewrite the AQL packets that a ROCm application sends to an AMD GPU.
//!
//! aqlhook puts a shadow in front of each hardware queue. When the application rings the doorbell,
//! the published packets run through a chain of [`Rewriter`]s and are then written to hardware. A
//! [`Plugin`] builds one rewriter for each queue. [`sim`] runs the same queue on a simulator, so a
//! plugin can be tested on any machine.
//!
//! ```
//! use aqlhook::Rewriter;
//! use aqlhook::aql::{Barrier, KernelDispatch};
//! use aqlhook::sim::Gpu;
//!
//! let gpu = Gpu::new();
//! let queue = gpu.queue(64);
//! queue.add(Rewriter::new(|batch, out| {
//!     for dispatch in batch.dispatches() {
//!         out.forward(dispatch)
//!             .insert_before(Barrier::after_earlier_packets())
//!             .marker(|placed| println!("runs as packet {}", placed.packet_id()));
//!     }
//! }));
//! queue.submit([KernelDispatch::new(0x1000)]);
//! gpu.run();
//! assert_eq!(queue.received().len(), 2);
//! ```
//!
//! The numbered rules that these pages cite are in `docs/plugin-guide/rules.md`.

pub use aqlhook_plugin::*;
#[cfg(aqlhook_loom)]
pub use loom;

// The engine. Its hidden modules are public only for the other crates of the workspace.
#[cfg(feature = "engine")]
#[doc(hidden)]
pub mod backend;
#[cfg(feature = "engine")]
#[doc(hidden)]
pub mod chain;
#[cfg(feature = "engine")]
#[doc(hidden)]
pub mod completion;
#[cfg(feature = "engine")]
#[doc(hidden)]
pub mod executor;
#[cfg(feature = "engine")]
pub mod host;
#[cfg(feature = "engine")]
#[doc(hidden)]
pub mod queue;
#[cfg(feature = "engine")]
#[doc(hidden)]
pub mod registry;
#[cfg(feature = "engine")]
#[doc(hidden)]
pub mod shared_state;
#[cfg(feature = "engine")]
pub mod sim;
#[cfg(feature = "engine")]
mod swap;
#[cfg(feature = "engine")]
#[doc(hidden)]
pub mod sync;

#[cfg(doctest)]
#[doc = include_str!("../docs/plugin-guide/testing.md")]
struct TestingPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/plugin-guide/kernels.md")]
struct KernelsPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/plugin-guide/hsa-tables.md")]
struct HsaTablesPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/plugin-guide/instrument.md")]
struct InstrumentPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/plugin-guide/opencl.md")]
struct OpenclPage;
