//! The plugins that are compiled into the program and the tool library.

use aqlhook::host::Definition;

/// Returns the definitions of the built-in plugins, sorted by name.
pub fn get_definitions() -> Vec<Definition> {
    vec![
        Definition::of::<aqlhook_capture::Capture>(),
        Definition::of::<aqlhook_instrument::Instrument>(),
        Definition::of::<aqlhook_log::Log>(),
        Definition::of::<aqlhook_serialize::Serialize>(),
        Definition::of::<aqlhook_trace::Trace>(),
        Definition::of::<aqlhook_validate::Validate>(),
        Definition::of::<aqlhook_watchdog::Watchdog>(),
    ]
}
