//! Whatever reads as a plugin's specification is written back as the same. Its options are refused
//! in one line, or come out of the launcher in a form that the tool library takes unchanged.
#![no_main]

mod seeds;

use aqlhook::host::{Configuration, Definition, Spec};
use aqlhook::{Host, Info, Needs, Opt, Plugin, Queue, Result, Rewriter};

const SEEDS: [&str; 4] = [
    "all:text='it''s',integer=-3,flag,duration=1s 500ms,size=4KiB",
    "all:path=~/a b,pattern=\"ns::f<\\d{1,3}>\",out=run/%h-%p.%r%%",
    " ALL : Kernel = gemm , skip=1,every=2,count=3,agent=0 ;\r\n all:flag=off",
    "\"./lib;a.so\":k=v;b",
];

struct AllOptionsPlugin;

impl Plugin for AllOptionsPlugin {
    const INFO: Info = Info::new("all", "").needs(Needs::OUTPUT).options(&[
        Opt::text("text", ""),
        Opt::integer("integer", ""),
        Opt::flag("flag", ""),
        Opt::duration("duration", "").default("1s"),
        Opt::size("size", ""),
        Opt::path("path", ""),
        Opt::pattern("pattern", ""),
    ]);

    fn new(_: &Host) -> Result<Self> {
        Ok(Self)
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        Rewriter::none()
    }
}

fn assert_round_trip(spec: &Spec) -> Spec {
    let [read] = Spec::parse_list(&spec.to_string()).unwrap().try_into().unwrap();
    assert_eq!(read, *spec);
    read
}

fn assert_printable(error: impl ToString) {
    let message = error.to_string();
    assert!(!message.contains(char::is_control), "{message:?}");
}

fn check_specs(text: &str) {
    let shipped = [Definition::of::<AllOptionsPlugin>()];
    for spec in Spec::parse_list(text).map_err(assert_printable).unwrap_or_default() {
        // Under this name, so that no input loads a library.
        let spec = Spec { plugin: "all".into(), ..assert_round_trip(&spec) };
        if let Ok(checked) = Configuration::resolve(&spec, &shipped).map_err(assert_printable) {
            let again = Configuration::resolve(&assert_round_trip(checked.spec()), &shipped);
            assert_eq!(again.unwrap().spec(), checked.spec());
        }
    }
}

libfuzzer_sys::fuzz_target!(init: seeds::write_seeds(SEEDS), |bytes: &[u8]| {
    check_specs(&String::from_utf8_lossy(bytes));
});
