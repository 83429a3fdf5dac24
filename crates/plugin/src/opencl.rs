//! An OpenCL program's calls and objects.

use std::ffi::CStr;
use std::fmt;

use crate::abi::{self, RawEvent, RawOpenclCall, RawOpenclObject};
use crate::{Dispatch, Host, Queue};

/// A call that the application has created to OpenCL. It is small enough for a callback to capture.
#[derive(Clone, Copy)]
pub struct OpenclCall(RawOpenclCall);

fn to_optional_id(id: u64) -> Option<u64> {
    (id != 0).then_some(id)
}

impl OpenclCall {
    /// The call's sequence number in the process, from 1, in order of entry.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The function, such as `clEnqueueNDRangeKernel`.
    pub fn name(&self) -> &'static str {
        // SAFETY: `name` is a static C string.
        unsafe { CStr::from_ptr(self.0.name) }.to_str().unwrap_or_default()
    }

    /// The Linux thread id of the caller.
    pub fn thread(&self) -> u32 {
        self.0.thread
    }

    /// The call's start time, on the clock of [`Host::now`].
    pub fn start(&self) -> u64 {
        self.0.start
    }

    /// The [id](OpenclObject::id) of the command queue argument.
    pub fn command_queue(&self) -> Option<u64> {
        to_optional_id(self.0.command_queue)
    }

    /// The [id](OpenclObject::id) of the kernel that the call launches.
    pub fn kernel(&self) -> Option<u64> {
        to_optional_id(self.0.kernel)
    }
}

impl fmt::Debug for OpenclCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OpenclCall({}: {})", self.id(), self.name())
    }
}

/// Finds the calls that caused one queue's dispatches. Store it in that queue's rewriter.
#[derive(Clone)]
pub struct OpenclCalls {
    host: Host,
    queue: Queue,
}

impl Host {
    /// Call this in [`Plugin::rewriter`](crate::Plugin::rewriter). Returns `None` unless the
    /// process has started OpenCL and the plugin has
    /// [`Needs::OPENCL_CALLS`](crate::Needs::OPENCL_CALLS).
    pub fn opencl_calls(&self, queue: &Queue) -> Option<OpenclCalls> {
        // SAFETY: `self` retains the host.
        unsafe { (self.table().has_opencl_calls)(self.raw()) }
            .then(|| OpenclCalls { host: self.clone(), queue: queue.clone() })
    }
}

impl OpenclCalls {
    /// The call that caused `dispatch`. `None` if there is no such call, or if the match is
    /// ambiguous.
    #[inline]
    pub fn of(&self, dispatch: Dispatch<'_>) -> Option<OpenclCall> {
        let (host, mut call) = (&self.host, RawOpenclCall::NONE);
        // SAFETY: `host` retains the host, and both pointers come from references.
        unsafe {
            (host.table().opencl_call)(host.raw(), self.queue.raw(), dispatch.index(), &mut call)
        }
        .then_some(OpenclCall(call))
    }
}

/// One of the application's OpenCL objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpenclObject(RawOpenclObject, OpenclKind);

/// The type of an [`OpenclObject`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is OpenCL's type of that name")]
pub enum OpenclKind {
    Context,
    CommandQueue,
    Event,
    Memory,
    Sampler,
    Program,
    Kernel,
}

impl OpenclObject {
    fn from_raw(raw: RawOpenclObject) -> Option<Self> {
        let kind = match raw.kind {
            abi::OPENCL_CONTEXT => OpenclKind::Context,
            abi::OPENCL_COMMAND_QUEUE => OpenclKind::CommandQueue,
            abi::OPENCL_EVENT => OpenclKind::Event,
            abi::OPENCL_MEMORY => OpenclKind::Memory,
            abi::OPENCL_SAMPLER => OpenclKind::Sampler,
            abi::OPENCL_PROGRAM => OpenclKind::Program,
            abi::OPENCL_KERNEL => OpenclKind::Kernel,
            _ => return None,
        };
        Some(Self(raw, kind))
    }

    /// Unique among the objects of all kinds.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The object's type.
    pub fn kind(&self) -> OpenclKind {
        self.1
    }

    /// The application's handle, which may have been freed and reused.
    pub fn handle(&self) -> usize {
        self.0.handle
    }
}

/// What an [`Event::Opencl`](crate::Event::Opencl) reports. Times are on the clock of
/// [`Host::now`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum OpenclEvent<'a> {
    /// A call has returned that began while the plugin was not paused.
    Returned {
        /// The call.
        call: OpenclCall,
        /// The time at which the call returned.
        end: u64,
        /// `CL_SUCCESS`, which is 0, or an error code.
        status: i32,
    },
    /// The application has created a context.
    ContextCreated(OpenclObject),
    /// The application has created a command queue.
    CommandQueueCreated(OpenclObject),
    /// A command has been enqueued, or the application has created a user event.
    EventCreated {
        /// The `cl_event`, whether or not the application has requested it.
        event: OpenclObject,
        /// A `cl_command_type`.
        command_type: u32,
        /// The call that created the event. Needs
        /// [`Needs::OPENCL_CALLS`](crate::Needs::OPENCL_CALLS).
        call: Option<OpenclCall>,
    },
    /// An event's execution status has changed.
    EventStatusChanged {
        /// The event.
        event: OpenclObject,
        /// From `CL_QUEUED`, which is 3, down to `CL_COMPLETE`; or an error code.
        status: i32,
        /// The time of the change, from the runtime's profiling.
        time: u64,
    },
    /// The application has created a buffer, an image or a pipe.
    MemoryCreated {
        /// The memory object.
        memory: OpenclObject,
        /// The size in bytes.
        bytes: u64,
    },
    /// The application has created a sampler.
    SamplerCreated(OpenclObject),
    /// The application has created a program.
    ProgramCreated(OpenclObject),
    /// A call that builds, compiles or links a program has returned.
    ProgramBuilt {
        /// The program.
        program: OpenclObject,
        /// The call's return value.
        status: i32,
    },
    /// The application has created a kernel.
    KernelCreated {
        /// The kernel.
        kernel: OpenclObject,
        /// The [id](OpenclObject::id) of its program, unless the application has released that.
        program: Option<u64>,
        /// The name of the kernel's function.
        name: &'a str,
    },
    /// The application has set one of a kernel's arguments.
    KernelArgumentSet {
        /// The kernel.
        kernel: OpenclObject,
        /// The argument's index, from 0.
        index: u32,
        /// The size in bytes.
        bytes: u64,
        /// `None` if the application passed only a size, as for local memory.
        value: Option<&'a [u8]>,
    },
    /// The runtime has freed a context, a command queue or an event; or the application has
    /// released its last reference to another object, which commands may still be using.
    Freed(OpenclObject),
}

impl<'a> OpenclEvent<'a> {
    /// `None` for a kind that is not OpenCL's, or is newer than this plugin.
    ///
    /// # Safety
    /// The pointers that `raw.kind` uses are valid for `'a`, and the others are null.
    pub(super) unsafe fn from_raw(raw: &'a RawEvent) -> Option<Self> {
        // SAFETY: `raw.opencl` is null or valid for `'a`.
        let details = unsafe { raw.opencl.as_ref() }?;
        let (call, status, bytes) = (OpenclCall(details.call), details.status, raw.bytes);
        if raw.kind == abi::EVENT_OPENCL_RETURNED {
            return Some(Self::Returned { call, end: raw.time, status });
        }
        let object = OpenclObject::from_raw(details.object)?;
        Some(match (raw.kind, object.kind()) {
            (abi::EVENT_OPENCL_CREATED, OpenclKind::Context) => Self::ContextCreated(object),
            (abi::EVENT_OPENCL_CREATED, OpenclKind::CommandQueue) => {
                Self::CommandQueueCreated(object)
            }
            (abi::EVENT_OPENCL_CREATED, OpenclKind::Event) => Self::EventCreated {
                event: object,
                command_type: details.command_type,
                call: to_optional_id(call.id()).map(|_| call),
            },
            (abi::EVENT_OPENCL_CREATED, OpenclKind::Memory) => {
                Self::MemoryCreated { memory: object, bytes }
            }
            (abi::EVENT_OPENCL_CREATED, OpenclKind::Sampler) => Self::SamplerCreated(object),
            (abi::EVENT_OPENCL_CREATED, OpenclKind::Program) => Self::ProgramCreated(object),
            (abi::EVENT_OPENCL_CREATED, OpenclKind::Kernel) => Self::KernelCreated {
                kernel: object,
                program: to_optional_id(details.program),
                // SAFETY: for a new kernel, `name` is a C string that is valid for `'a`.
                name: unsafe { CStr::from_ptr(details.name) }.to_str().unwrap_or_default(),
            },
            (abi::EVENT_OPENCL_FREED, _) => Self::Freed(object),
            (abi::EVENT_OPENCL_STATUS_CHANGED, _) => {
                Self::EventStatusChanged { event: object, status, time: raw.time }
            }
            (abi::EVENT_OPENCL_PROGRAM_BUILT, _) => Self::ProgramBuilt { program: object, status },
            (abi::EVENT_OPENCL_ARGUMENT_SET, _) => Self::KernelArgumentSet {
                kernel: object,
                index: details.argument,
                bytes,
                // SAFETY: `value` is not null here, so it has `bytes` bytes that are valid for
                // `'a`.
                value: (!details.value.is_null()).then(|| unsafe {
                    std::slice::from_raw_parts(details.value.cast(), bytes as usize)
                }),
            },
            _ => return None,
        })
    }
}
