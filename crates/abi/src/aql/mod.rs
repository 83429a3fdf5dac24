//! The 64-byte AQL packets, and the queue, signal and kernel structs that they point at.
//!
//! Everything here is plain data. A [`Packet`] is any 64 bytes; [`Packet::kind`] reads it as one
//! of the typed packets, each of which converts back with `into()`.
//!
//! ```
//! use aqlhook::aql::{KernelDispatch, Kind, Packet};
//!
//! let packet: Packet = KernelDispatch::new(0x1000).into();
//! assert!(matches!(packet.kind(), Kind::KernelDispatch(d) if d.kernel_object == 0x1000));
//! ```

mod barrier;
mod descriptor;
mod dispatch;
mod display;
mod header;
mod launch;
mod packet;
mod queue;
mod signal;
mod vendor;

pub use barrier::{Barrier, BarrierValue, Condition};
pub use descriptor::{
    CodeProperties, KernargPreload, KernelDescriptor, PgmRsrc1, PgmRsrc2, PgmRsrc3,
};
pub use dispatch::{AgentDispatch, ExtendedDispatch, KernelDispatch};
pub use header::{FenceScope, Header, PacketType, VendorFormat};
pub use launch::Launch;
pub use packet::{Kind, Packet};
pub use queue::{AmdQueue, HsaQueue, QueueProperties, QueueType};
pub use signal::{AmdSignal, Signal, SignalKind};
pub use vendor::{Marker, MarkerHandler, Pm4IndirectBuffer};

/// Defines a C enumeration that may contain unknown values. `Debug` prints known values by name.
macro_rules! open_enum {
    ($(#[$doc:meta])* $name:ident($repr:ty) { $($(#[$value_doc:meta])* $value:ident = $number:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(transparent)]
        pub struct $name(pub $repr);

        impl $name {
            $($(#[$value_doc])* pub const $value: Self = Self($number);)*
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match *self {
                    $(Self::$value => f.write_str(stringify!($value)),)*
                    Self(other) => write!(f, "{}({other:#x})", stringify!($name)),
                }
            }
        }
    };
}
use open_enum;
