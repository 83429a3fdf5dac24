//! `sim::check` accepts valid plugins, and names the rule that each faulty one breaks.

use aqlhook::aql::{Barrier, Signal};
use aqlhook::host::{Configuration, Definition};
use aqlhook::sim::{CHECK_SEEDS, check, check_seed};
use aqlhook::{Gate, Host, Info, Needs, Opt, Plugin, Queue, Result, Rewriter};

struct ConfigurablePlugin {
    mode: String,
    gates: Vec<Gate>,
}

impl Plugin for ConfigurablePlugin {
    const INFO: Info = Info::new("configurable", "For tests")
        .needs(Needs::COMPLETION)
        .needs(Needs::KERNELS)
        .options(&[Opt::text("mode", "what to do")]);

    fn new(host: &Host) -> Result<Self> {
        let mode: String = host.option("mode")?;
        if mode == "slow-gates" {
            host.tick_every(std::time::Duration::from_millis(20));
        }
        Ok(Self { mode, gates: Vec::new() })
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        let (mode, mut last_signal) = (self.mode.clone(), Signal::NONE);
        Rewriter::new(move |batch, out| {
            for packet in batch {
                let completion_signal = std::mem::replace(
                    &mut last_signal,
                    packet.completion_signal().unwrap_or_default(),
                );
                match (mode.as_str(), packet.dispatch()) {
                    ("awaits-all", _) => {
                        _ = out.forward(packet).on_complete(|_, _| {}).before_resume(|_, _| {})
                    }
                    ("drops-kernels", Some(_)) | ("drops-all", _) => _ = out.drop(packet),
                    ("doubles", Some(_)) => _ = out.replace(packet, &[*packet; 2]).marker(|_| {}),
                    ("slow-gates" | "closed-gates", Some(_)) => {
                        _ = out
                            .forward(packet)
                            .gate(|plugin: &mut Self, gate| plugin.gates.push(gate))
                    }
                    ("too-much-lds", Some(launch)) => {
                        _ = out.edit(launch, launch.with_group_segment_size(1 << 20))
                    }
                    ("reuses-a-signal", _) => {
                        _ = out
                            .forward(packet)
                            .insert_before(Barrier { completion_signal, ..Barrier::new() })
                    }
                    ("expects-kernels", launch) => _ = launch.expect("only kernels"),
                    _ => {}
                }
            }
        })
    }

    fn tick(&mut self) -> Result {
        self.gates.clear();
        Ok(())
    }
}

#[test]
fn valid_plugins_pass() {
    for mode in ["idle", "awaits-all", "drops-kernels", "doubles", "slow-gates"] {
        check::<ConfigurablePlugin>(&format!("mode={mode}"));
    }
}

#[test]
fn faulty_plugins_report_the_violated_rule() {
    for (mode, rules, detail) in [
        ("closed-gates", &[2][..], "is a gate never opened"),
        ("too-much-lds", &[2], "exceeds the LDS size"),
        ("drops-all", &[9], "unknown format"),
        ("reuses-a-signal", &[2, 11], ""),
        ("expects-kernels", &[11], "it panicked: only kernels"),
    ] {
        let plugin =
            Configuration::parse(Definition::of::<ConfigurablePlugin>(), &format!("mode={mode}"))
                .unwrap();
        let violation =
            CHECK_SEEDS.into_iter().try_for_each(|seed| check_seed(&plugin, seed)).unwrap_err();
        assert!(
            rules.contains(&violation.rule) && violation.detail.contains(detail),
            "{mode}: {violation}"
        );
        assert_eq!(check_seed(&plugin, violation.seed).unwrap_err().rule, violation.rule);
    }
}

#[test]
#[should_panic(expected = "plugin configurable: rule 2 is broken with seed 0")]
fn check_panics_with_the_rule() {
    check::<ConfigurablePlugin>("mode=too-much-lds");
}
