//! Exports a Rust plugin through the C interface.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr;

use aqlhook_abi::text::to_c_string;

use crate::abi::{
    Failure, INTERFACE_VERSION, RawEvent, RawHost, RawOption, RawPlugin, RawQueue, RawReply,
    RawRewriter,
};
use crate::panic_guard::{catch_failure, catch_panic};
use crate::rewriter::destroy_box;
use crate::{Event, Host, Plugin, Queue};

/// Makes this crate's library a plugin that `aqlhook run -p PATH` can load.
///
/// The crate needs `crate-type = ["cdylib"]`, and must unwind on a panic, which is the default.
#[macro_export]
macro_rules! export_plugin {
    ($plugin:ty) => {
        const _: () = {
            #[cfg(panic = "abort")]
            compile_error!("a plugin must be built with `panic = \"unwind\"`, or its panic would abort the application");

            #[unsafe(no_mangle)]
            extern "C" fn aqlhook_negotiate(_host_version: u32) -> *const $crate::abi::RawPlugin {
                static EXPORTED: ::std::sync::OnceLock<$crate::Exported> = ::std::sync::OnceLock::new();
                EXPORTED.get_or_init($crate::Exported::new::<$plugin>).raw()
            }
        };
    };
}

/// A [`RawPlugin`], with the memory that it points at.
pub struct Exported {
    raw: RawPlugin,
    _options: Vec<RawOption>,
    _strings: Vec<CString>,
}

// SAFETY: the struct is immutable, and its pointers refer to allocations that it owns.
unsafe impl Send for Exported {}
// SAFETY: as for `Send`.
unsafe impl Sync for Exported {}

impl Exported {
    /// Describes `P`.
    pub fn new<P: Plugin>() -> Self {
        let mut strings = Vec::new();
        let mut store_string = |text: &str| strings.push_mut(to_c_string(text)).as_ptr();
        let options: Vec<RawOption> = (P::INFO.options.iter())
            .map(|option| RawOption {
                name: store_string(option.name),
                kind: option.kind,
                about: store_string(option.about),
                default_value: option.default.map_or(ptr::null(), &mut store_string),
            })
            .collect();
        let raw = RawPlugin {
            size: size_of::<RawPlugin>(),
            interface_version: INTERFACE_VERSION,
            name: store_string(P::INFO.name),
            about: store_string(P::INFO.about),
            needs: P::INFO.needs.0,
            options: options.as_ptr(),
            option_count: options.len(),
            commands: P::INFO.commands.map_or(ptr::null(), &mut store_string),
            create: Some(create_plugin::<P>),
            rewrite: None,
            create_rewriter: Some(create_rewriter::<P>),
            event: Some(handle_event::<P>),
            tick: Some(handle_tick::<P>),
            command: Some(handle_command::<P>),
            finish: Some(finish_plugin::<P>),
            destroy: Some(destroy_box::<P>),
            default_output: P::INFO.default_output.map_or(ptr::null(), store_string),
        };
        Self { raw, _options: options, _strings: strings }
    }

    /// Valid for as long as `self` is neither moved nor dropped.
    pub fn raw(&self) -> *const RawPlugin {
        &self.raw
    }
}

unsafe extern "C-unwind" fn create_plugin<P: Plugin>(
    host: *const RawHost,
    state: *mut *mut c_void,
) -> Failure {
    catch_failure(|| {
        // SAFETY: the host passes a valid `host`, and `state` is valid for a write.
        unsafe { *state = Box::into_raw(Box::new(P::new(&Host::retain_raw(host))?)).cast() };
        Ok(())
    })
}

unsafe extern "C-unwind" fn create_rewriter<P: Plugin>(
    state: *mut c_void,
    queue: *const RawQueue,
    rewriter: *mut RawRewriter,
) -> Failure {
    // SAFETY: the host passes the state from `create_plugin`, to one call at a time, and valid
    // pointers.
    catch_panic(|| unsafe {
        *rewriter = (*state.cast::<P>()).rewriter(Queue::from_raw(queue)).into_raw()
    })
}

unsafe extern "C-unwind" fn handle_event<P: Plugin>(
    state: *mut c_void,
    event: *const RawEvent,
) -> Failure {
    // SAFETY: the host passes the state from `create_plugin`, to one call at a time, and a valid
    // event.
    catch_failure(|| unsafe {
        Event::from_raw(&*event).map_or(Ok(()), |event| (*state.cast::<P>()).event(event))
    })
}

unsafe extern "C-unwind" fn handle_tick<P: Plugin>(state: *mut c_void) -> Failure {
    // SAFETY: the host passes the state from `create_plugin`, to one call at a time.
    catch_failure(|| unsafe { (*state.cast::<P>()).tick() })
}

unsafe extern "C-unwind" fn handle_command<P: Plugin>(
    state: *mut c_void,
    words: *const *const c_char,
    count: usize,
    reply: *mut RawReply,
) -> Failure {
    // SAFETY: the host passes the state from `create_plugin`, to one call at a time, with `count` C
    // strings and a valid reply.
    catch_panic(|| unsafe {
        let words: Vec<&str> = (0..count)
            .map(|index| CStr::from_ptr(*words.add(index)).to_str().unwrap_or_default())
            .collect();
        let result = (*state.cast::<P>()).command(&words).map_err(|error| error.to_string());
        let (Ok(text) | Err(text)) = &result;
        ((*reply).write)(reply, text.as_ptr().cast(), text.len(), result.is_err());
    })
}

unsafe extern "C-unwind" fn finish_plugin<P: Plugin>(state: *mut c_void) -> Failure {
    // SAFETY: the host passes the state from `create_plugin`, to one call at a time.
    catch_failure(|| unsafe { (*state.cast::<P>()).finish() })
}
