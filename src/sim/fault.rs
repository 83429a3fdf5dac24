//! Packet validation, and the faults that stop a queue.

use crate::aql::{FenceScope, Kind, Launch, Packet, Signal};

const MAX_WORKGROUP_SIZE: u64 = 1024;
const MAX_LDS_BYTES: u32 = 64 << 10;

/// Why the packet processor has stopped a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// A packet type or vendor format that a GPU rejects, such as a marker or an agent dispatch.
    #[error("the packet type or vendor format is not supported")]
    PacketFormat,
    /// Reserved header bits, a reserved fence scope or an unknown condition.
    #[error("the packet contains a reserved value")]
    Reserved,
    /// No dimensions, or a size other than 1 in a dimension that is not used.
    #[error("the launch's dimensions do not match its sizes")]
    Dimensions,
    /// A workgroup of no work-items, or of more than 1,024.
    #[error("the workgroup is empty or too large")]
    WorkgroupSize,
    /// More than 64 KiB of LDS.
    #[error("`group_segment_size` exceeds the LDS size")]
    GroupSegmentSize,
    /// A null `kernel_object`.
    #[error("`kernel_object` is null")]
    NullKernel,
    /// A handle that is not a signal of this GPU.
    #[error("{0} is not a signal")]
    UnknownSignal(Signal),
    /// The doorbell value refers to a slot that is not reserved.
    #[error("the doorbell is ahead of the write index")]
    Doorbell,
}

impl Fault {
    /// The `hsa_status_t` that ROCr reports for it.
    pub fn status(self) -> u32 {
        match self {
            Self::Dimensions => 0x100D,
            Self::GroupSegmentSize => 0x1003,
            Self::NullKernel => 0x1010,
            Self::WorkgroupSize => 0x1001,
            _ => 0x1009,
        }
    }
}

/// Validates the fields of `packet`, without resolving its signals or addresses.
pub(super) fn validate_packet(packet: &Packet) -> Result<(), Fault> {
    let header = packet.header();
    match packet.kind() {
        Kind::Marker(_) | Kind::AgentDispatch(_) | Kind::Unknown(_) | Kind::Invalid => {
            Err(Fault::PacketFormat)
        }
        _ if header.reserved() != 0
            || header.acquire().max(header.release()) == FenceScope::Reserved =>
        {
            Err(Fault::Reserved)
        }
        Kind::BarrierValue(wait) if wait.condition.holds(0, 0).is_none() => Err(Fault::Reserved),
        _ => packet.launch().as_ref().map_or(Ok(()), validate_launch),
    }
}

fn validate_launch(launch: &Launch) -> Result<(), Fault> {
    let (dimensions, workgroup) =
        (usize::from(launch.dimensions()), launch.workgroup_size().map(u64::from));
    let mut unused = workgroup.into_iter().zip(launch.grid_size()).skip(dimensions);
    if dimensions == 0 || unused.any(|sizes| sizes != (1, 1)) {
        Err(Fault::Dimensions)
    } else if !(1..=MAX_WORKGROUP_SIZE).contains(&workgroup.iter().product()) {
        Err(Fault::WorkgroupSize)
    } else if launch.group_segment_size() > MAX_LDS_BYTES {
        Err(Fault::GroupSegmentSize)
    } else if launch.kernel_object() == 0 {
        Err(Fault::NullKernel)
    } else {
        Ok(())
    }
}
