//! Formats a packet as one line: its kind, then `key=value` fields.

use std::fmt::{self, Display, Formatter};

use super::{Barrier, FenceScope, Header, Kind, Launch, Packet};

impl Display for Packet {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.kind() {
            Kind::KernelDispatch(_) => write!(f, "dispatch {}", Launch::new(self))?,
            Kind::ExtendedDispatch(extended) => {
                let cluster = DisplayDimensions(extended.cluster_size);
                write!(f, "extended-dispatch {} cluster={cluster}", Launch::new(self))?;
            }
            Kind::AgentDispatch(call) => {
                let [a, b, c, d] = call.arguments;
                write!(
                    f,
                    "agent-dispatch function={} arguments={a:#x},{b:#x},{c:#x},{d:#x}",
                    call.function
                )?;
            }
            Kind::BarrierAnd(barrier) => write_barrier(f, "barrier-and", barrier)?,
            Kind::BarrierOr(barrier) => write_barrier(f, "barrier-or", barrier)?,
            Kind::BarrierValue(wait) => write!(
                f,
                "barrier-value waits={} mask={:#x} condition={:?} value={}",
                wait.signal, wait.mask, wait.condition, wait.value
            )?,
            Kind::Pm4IndirectBuffer(buffer) => {
                write!(f, "pm4 address={:#x} words={}", buffer.address(), buffer.words())?;
            }
            Kind::Marker(marker) => return write!(f, "marker handler={:#x}", marker.callback),
            Kind::Invalid => return f.write_str("invalid"),
            Kind::Unknown(bytes) => {
                f.write_str("unknown bytes=")?;
                return bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"));
            }
        }
        write_ordering(f, self.header())?;
        match self.completion_signal() {
            Some(signal) if signal.is_some() => write!(f, " signal={signal}"),
            _ => Ok(()),
        }
    }
}

impl Display for Launch {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "object={:#x} grid={} workgroup={} lds={} scratch={} kernarg={:#x}",
            self.kernel_object(),
            DisplayDimensions(self.grid_size()),
            DisplayDimensions(self.workgroup_size()),
            self.group_segment_size(),
            self.private_segment_size(),
            self.kernarg_address(),
        )?;
        match self.dependency_signal() {
            signal if signal.is_some() => write!(f, " waits={signal}"),
            _ => Ok(()),
        }
    }
}

impl Display for Header {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.packet_type())?;
        write_ordering(f, *self)
    }
}

impl Display for FenceScope {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Agent => "agent",
            Self::System => "system",
            Self::Reserved => "reserved",
        })
    }
}

struct DisplayDimensions<T>([T; 3]);

impl<T: Display> Display for DisplayDimensions<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let [x, y, z] = &self.0;
        write!(f, "{x}x{y}x{z}")
    }
}

fn write_barrier(f: &mut Formatter<'_>, name: &str, barrier: &Barrier) -> fmt::Result {
    f.write_str(name)?;
    let mut separator = " waits=";
    for signal in barrier.dependencies.iter().filter(|signal| signal.is_some()) {
        write!(f, "{separator}{signal}")?;
        separator = ",";
    }
    Ok(())
}

fn write_ordering(f: &mut Formatter<'_>, header: Header) -> fmt::Result {
    if header.barrier() {
        f.write_str(" barrier=1")?;
    }
    for (name, scope) in [("acquire", header.acquire()), ("release", header.release())] {
        if scope != FenceScope::None {
            write!(f, " {name}={scope}")?;
        }
    }
    Ok(())
}
