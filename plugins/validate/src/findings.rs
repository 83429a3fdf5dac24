//! Writes findings, and only counts those that repeat an earlier one.

use std::collections::BTreeMap;
use std::fmt;

use aqlhook::{Host, Input, Output, Queue};

use crate::Rule;

pub struct FindingLog {
    host: Host,
    output: Output,
    ignored_rules: Vec<Rule>,
    max_shown_per_rule: usize,
    rule_statistics: BTreeMap<Rule, RuleStatistics>,
}

#[derive(Default)]
struct RuleStatistics {
    finding_count: u64,
    shown_keys: Vec<FindingKey>,
}

/// Findings of one rule with equal keys are shown once.
#[derive(PartialEq)]
struct FindingKey {
    /// Identifies the check within the rule.
    subject: &'static str,
    /// The kernel's id, for a dispatch.
    kernel_id: Option<u64>,
    writer: Option<String>,
}

impl FindingLog {
    pub fn new(host: &Host, ignored_rules: Vec<Rule>, max_shown_per_rule: usize) -> Self {
        Self {
            host: host.clone(),
            output: host.output(),
            ignored_rules,
            max_shown_per_rule,
            rule_statistics: BTreeMap::new(),
        }
    }

    pub fn add_finding(
        &mut self,
        (rule, subject): (Rule, &'static str),
        queue: &Queue,
        input: Input<'_>,
        problem: impl fmt::Display,
    ) {
        if self.ignored_rules.contains(&rule) {
            return;
        }
        let kernel = input.dispatch().map(|dispatch| dispatch.kernel());
        let writer = input.writer().map(String::from);
        let key = FindingKey { subject, kernel_id: kernel.map(|kernel| kernel.id()), writer };
        let statistics = self.rule_statistics.entry(rule).or_default();
        statistics.finding_count += 1;
        if statistics.shown_keys.len() < self.max_shown_per_rule
            && !statistics.shown_keys.contains(&key)
        {
            statistics.shown_keys.push(key);
            let author = match input.writer() {
                None => "the application".into(),
                Some("handler") => "an intercept handler".into(),
                Some(plugin) => format!("plugin {}", plugin.escape_debug()),
            };
            let named = kernel.filter(|kernel| kernel.is_named());
            let kernel = named.map_or_default(|kernel| format!("  kernel: {kernel}\n"));
            let (index, id, gpu) = (input.index(), queue.id(), queue.agent().index());
            // Unbuffered, because this packet may cause a queue error that aborts the process.
            self.output.write_now(format_args!(
                "validate: [{rule}] {subject} {problem}\n  \
                 packet {index} of queue {id} on GPU {gpu}, written by {author}\n{kernel}  {input}\n"
            ));
        }
        self.host.count_finding();
    }

    /// `None` if no rule has a finding.
    pub fn format_summary(&self) -> Option<String> {
        let format_line = |(rule, statistics): (&Rule, &RuleStatistics)| {
            let (count, shown_count) = (statistics.finding_count, statistics.shown_keys.len());
            let noun = if count == 1 { "finding" } else { "findings" };
            format!(
                "validate: {count} {noun} of [{rule}], {shown_count} shown
"
            )
        };
        (!self.rule_statistics.is_empty())
            .then(|| self.rule_statistics.iter().map(format_line).collect())
    }
}
