//! A plugin's validated metadata and entry points, before it is started.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use aqlhook_plugin::Exported;

use crate::Plugin;
use crate::abi::{self, INTERFACE_VERSION, RawPlugin};
use crate::host::{OptionInfo, OptionKind};

/// The dispatch filter's options, which every plugin accepts. With any of them except `agent`, a
/// plugin receives only the matching dispatches.
const FILTER_OPTIONS: [(&str, OptionKind, &str); 5] = [
    ("kernel", OptionKind::Pattern, "only kernels whose demangled or mangled name has a match"),
    ("skip", OptionKind::Integer, "skip the first N of those dispatches"),
    ("every", OptionKind::Integer, "then take every Nth"),
    ("count", OptionKind::Integer, "and stop after taking N"),
    ("agent", OptionKind::Integer, "only queues of this GPU, counted from 0"),
];

/// Why a [`RawPlugin`] is invalid.
#[derive(Debug, thiserror::Error)]
pub(super) enum DefinitionError {
    #[error("`aqlhook_negotiate` rejected version {INTERFACE_VERSION} of the plugin interface")]
    VersionRejected,
    #[error(
        "it needs version {0} of the plugin interface, and this aqlhook has {INTERFACE_VERSION}; \
         update aqlhook"
    )]
    NewerVersion(u32),
    #[error("`aqlhook_plugin.size` is {0}; set it to the size of the struct")]
    InvalidSize(usize),
    #[error("`aqlhook_plugin.name` is null")]
    Unnamed,
    #[error("option {0} has a null `name`")]
    UnnamedOption(usize),
    #[error("option {index} has the unknown `kind` {kind}")]
    UnknownOptionKind { index: usize, kind: u32 },
    #[error("the option `{0}` is declared twice, or is reserved")]
    DuplicateOption(String),
}

/// A plugin's name, options, needs and entry points.
#[derive(Clone)]
pub struct Definition(Arc<DefinitionInner>);

struct DefinitionInner {
    name: String,
    about: String,
    commands: Option<String>,
    /// The plugin's own options, followed by [`FILTER_OPTIONS`].
    options: Vec<OptionInfo>,
    /// Only the function pointers and `needs` are used; the other data has been copied.
    raw: RawPlugin,
}

// SAFETY: the data pointers in `raw` are never dereferenced.
unsafe impl Send for DefinitionInner {}
// SAFETY: as for `Send`.
unsafe impl Sync for DefinitionInner {}

impl Definition {
    /// A plugin that is compiled into this program.
    ///
    /// # Panics
    /// If it declares an option twice, or one of the filter's.
    pub fn of<P: Plugin>() -> Self {
        // SAFETY: `Exported` builds a valid table.
        unsafe { Self::from_raw(Exported::new::<P>().raw()) }
            .unwrap_or_else(|cause| panic!("plugin {}: {cause}", P::INFO.name))
    }

    /// # Safety
    /// `raw` is null or satisfies the contract of [`RawPlugin`], and its functions stay loaded.
    pub(super) unsafe fn from_raw(raw: *const RawPlugin) -> Result<Self, DefinitionError> {
        // SAFETY: a non-null `raw` points to a `RawPlugin` of `raw.size` bytes.
        let raw = unsafe { read_raw_plugin(raw) }?;
        if raw.interface_version > INTERFACE_VERSION {
            return Err(DefinitionError::NewerVersion(raw.interface_version));
        }
        let read_text = |pointer: *const c_char| {
            // SAFETY: each text field of a `RawPlugin` and its options is null or a C string.
            let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
            text.map(|text| text.to_string_lossy().into_owned())
        };
        let mut options = Vec::new();
        for index in 0..raw.option_count {
            // SAFETY: `raw.options` points to `option_count` entries.
            let option = unsafe { *raw.options.add(index) };
            options.push(OptionInfo {
                name: read_text(option.name)
                    .ok_or(DefinitionError::UnnamedOption(index))?
                    .to_lowercase(),
                kind: OptionKind::from_raw(option.kind)
                    .ok_or(DefinitionError::UnknownOptionKind { index, kind: option.kind })?,
                about: read_text(option.about).unwrap_or_default(),
                default: read_text(option.default_value),
            });
        }
        if raw.needs & abi::NEEDS_OUTPUT != 0 {
            let default = read_text(raw.default_output);
            let default_hint = if default.is_none() { "; stderr by default" } else { "" };
            let about = format!("the file to write (%p process, %h host, %r rank){default_hint}");
            options.push(OptionInfo { name: "out".into(), kind: OptionKind::Path, about, default });
        }
        options.extend(FILTER_OPTIONS.map(|(name, kind, about)| OptionInfo {
            name: name.into(),
            kind,
            about: about.into(),
            default: None,
        }));
        if let Some((_, duplicate)) = options
            .iter()
            .enumerate()
            .find(|(index, option)| options[..*index].iter().any(|other| other.name == option.name))
        {
            return Err(DefinitionError::DuplicateOption(duplicate.name.clone()));
        }
        let commands = read_text(raw.commands);
        let name = read_text(raw.name).ok_or(DefinitionError::Unnamed)?;
        Ok(Self(Arc::new(DefinitionInner {
            name,
            about: read_text(raw.about).unwrap_or_default(),
            commands,
            options,
            raw,
        })))
    }

    /// The name that users type, and that messages use.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// A one-line description.
    pub fn about(&self) -> &str {
        &self.0.about
    }

    /// Help for the plugin's commands, one line per command.
    pub fn commands(&self) -> Option<&str> {
        self.0.commands.as_deref()
    }

    /// Its options, without those of the filter that every plugin takes.
    pub fn own_options(&self) -> &[OptionInfo] {
        &self.0.options[..self.0.options.len() - FILTER_OPTIONS.len()]
    }

    /// The options of the filter that every plugin takes.
    pub fn filter_options(&self) -> &[OptionInfo] {
        &self.0.options[self.own_options().len()..]
    }

    /// The names of the plugin's `NEEDS_` flags.
    pub fn needs(&self) -> Vec<&'static str> {
        let need_names = [
            (abi::NEEDS_OUTPUT, "output"),
            (abi::NEEDS_KERNELS, "kernels"),
            (abi::NEEDS_COMPLETION, "completion"),
            (abi::NEEDS_COMPLETION_COUNT, "completion count"),
            (abi::NEEDS_ORIGIN, "origin"),
            (abi::NEEDS_OPENCL_CALLS, "OpenCL calls"),
            (abi::NEEDS_OPENCL_OBJECTS, "OpenCL objects"),
            (abi::NEEDS_OPENCL_EVENTS, "OpenCL events"),
        ];
        need_names
            .iter()
            .filter(|(bit, _)| self.raw().needs & bit != 0)
            .map(|(_, name)| *name)
            .collect()
    }

    /// The plugin's own options, followed by those of the filter.
    pub fn options(&self) -> &[OptionInfo] {
        &self.0.options
    }

    pub(crate) fn has_output(&self) -> bool {
        self.0.raw.needs & abi::NEEDS_OUTPUT != 0
    }

    pub(crate) fn default_output(&self) -> Option<&str> {
        self.own_options().last().filter(|_| self.has_output())?.default.as_deref()
    }

    pub(crate) fn raw(&self) -> &RawPlugin {
        &self.0.raw
    }
}

/// Copies the prefix of `raw` that both versions define. Fields that an older plugin lacks are
/// zero.
///
/// # Safety
/// `raw` is null, or points to as many bytes as its `size` field states.
unsafe fn read_raw_plugin(raw: *const RawPlugin) -> Result<RawPlugin, DefinitionError> {
    if raw.is_null() {
        return Err(DefinitionError::VersionRejected);
    }
    // SAFETY: `raw` points to `size` bytes, and zero is valid for every field of `RawPlugin`.
    unsafe {
        let (size, mut table) = (raw.cast::<usize>().read(), std::mem::zeroed::<RawPlugin>());
        if size < std::mem::offset_of!(RawPlugin, about) || !size.is_multiple_of(8) {
            return Err(DefinitionError::InvalidSize(size));
        }
        raw.cast::<u8>()
            .copy_to_nonoverlapping((&raw mut table).cast(), size.min(size_of::<RawPlugin>()));
        Ok(table)
    }
}
