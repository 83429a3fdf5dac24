//! How a plugin describes itself.

use crate::abi;

/// A plugin's name, options and needs.
#[derive(Clone, Copy, Debug)]
pub struct Info {
    #[doc(hidden)]
    pub name: &'static str,
    pub(super) about: &'static str,
    pub(super) needs: Needs,
    pub(super) options: &'static [Opt],
    pub(super) commands: Option<&'static str>,
    pub(super) default_output: Option<&'static str>,
}

impl Info {
    /// `about` is a one-line description of the plugin.
    pub const fn new(name: &'static str, about: &'static str) -> Self {
        Self { name, about, needs: Needs(0), options: &[], commands: None, default_output: None }
    }

    /// Adds a service that the plugin uses. A service that no plugin needs has no cost.
    pub const fn needs(self, needs: Needs) -> Self {
        Self { needs: Needs(self.needs.0 | needs.0), ..self }
    }

    /// Writes the output to `path` instead of stderr, unless `out=PATH` overrides it. Implies
    /// [`Needs::OUTPUT`].
    pub const fn default_output(self, path: &'static str) -> Self {
        Self { default_output: Some(path), ..self.needs(Needs::OUTPUT) }
    }

    /// Sets the plugin's own options.
    pub const fn options(self, options: &'static [Opt]) -> Self {
        Self { options, ..self }
    }

    /// Sets the help for [`Plugin::command`](crate::Plugin::command), a line for each command.
    pub const fn commands(self, help: &'static str) -> Self {
        Self { commands: Some(help), ..self }
    }
}

/// A service of the framework.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Needs(pub(super) u64);

impl Needs {
    /// [`Host::output`](crate::Host::output), and with it the option `out=PATH`.
    pub const OUTPUT: Self = Self(abi::NEEDS_OUTPUT);
    /// Each dispatch's [`Kernel`](crate::Kernel) and argument bytes, and the events of code
    /// objects.
    pub const KERNELS: Self = Self(abi::NEEDS_KERNELS);
    /// [`Completion`](crate::Completion)s, [`Gate`](crate::Gate)s and buffers.
    pub const COMPLETION: Self = Self(abi::NEEDS_COMPLETION);
    /// [`Host::incomplete_count`](crate::Host::incomplete_count), of the packets that the plugin
    /// gives a [marker](crate::Edit::marker) and that have no completion signal. Such packets of a
    /// queue share one signal; no packet is added.
    pub const COMPLETION_COUNT: Self = Self(abi::NEEDS_COMPLETION_COUNT);
    /// Each packet's [`Origin`](crate::Origin).
    pub const ORIGIN: Self = Self(abi::NEEDS_ORIGIN);
    /// The [`OpenclCall`](crate::OpenclCall) that caused each dispatch, and an event when a call
    /// returns.
    pub const OPENCL_CALLS: Self = Self(abi::NEEDS_OPENCL_CALLS);
    /// The [`OpenclEvent`](crate::OpenclEvent)s of contexts, command queues, memory objects,
    /// samplers, programs and kernels.
    pub const OPENCL_OBJECTS: Self = Self(abi::NEEDS_OPENCL_OBJECTS);
    /// The events of `cl_event`s. The OpenCL runtime then profiles every command.
    pub const OPENCL_EVENTS: Self = Self(abi::NEEDS_OPENCL_EVENTS);
}

/// One option. The framework validates the user's value before the program starts.
#[derive(Clone, Copy, Debug)]
pub struct Opt {
    pub(super) name: &'static str,
    pub(super) kind: u32,
    pub(super) about: &'static str,
    pub(super) default: Option<&'static str>,
}

impl Opt {
    const fn new(name: &'static str, kind: u32, about: &'static str) -> Self {
        Self { name, kind, about, default: None }
    }

    /// Any text; read it as a `String`.
    pub const fn text(name: &'static str, about: &'static str) -> Self {
        Self::new(name, abi::OPTION_TEXT, about)
    }

    /// An integer; read it as any integer type.
    pub const fn integer(name: &'static str, about: &'static str) -> Self {
        Self::new(name, abi::OPTION_INTEGER, about)
    }

    /// On or off; read it as a `bool`. It is off by default, and the key alone turns it on.
    pub const fn flag(name: &'static str, about: &'static str) -> Self {
        Self::new(name, abi::OPTION_FLAG, about).default("off")
    }

    /// A duration such as `500ms`; read it as a `Duration`.
    pub const fn duration(name: &'static str, about: &'static str) -> Self {
        Self::new(name, abi::OPTION_DURATION, about)
    }

    /// A size such as `4KiB`; read it as an integer, in bytes.
    pub const fn size(name: &'static str, about: &'static str) -> Self {
        Self::new(name, abi::OPTION_SIZE, about)
    }

    /// A file's path; read it as a `PathBuf`, which is absolute.
    pub const fn path(name: &'static str, about: &'static str) -> Self {
        Self::new(name, abi::OPTION_PATH, about)
    }

    /// A regular expression; read it as a [`Regex`](crate::Regex).
    ///
    /// The SDK builds `regex` without its `perf` feature. A plugin that matches on every dispatch
    /// can enable that feature by adding `regex` to its own dependencies.
    pub const fn pattern(name: &'static str, about: &'static str) -> Self {
        Self::new(name, abi::OPTION_PATTERN, about)
    }

    /// Sets the value that the option has when it is not given, as a user would type it.
    pub const fn default(self, value: &'static str) -> Self {
        Self { default: Some(value), ..self }
    }
}
