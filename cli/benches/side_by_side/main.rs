//! Benchmarks each interface against ROCr's own intercept queue, on the virtual GPU. `benches/run`
//! starts this program; arguments select the tables whose titles contain one of them as a word.

mod commands;
mod runner;
mod tables;

const AQLHOOK: &str = env!("CARGO_BIN_EXE_aqlhook");

fn main() {
    // `cargo test --benches` also starts this program, without `--bench`.
    if !std::env::args().any(|word| word == "--bench") {
        return;
    }
    let filters: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let matches_filters = |title: &str| {
        let contains = |word: &String| {
            title.split([' ', ',']).any(|title_word| title_word.eq_ignore_ascii_case(word.trim()))
        };
        filters.is_empty() || filters.iter().any(contains)
    };
    let all_tables = tables::ALL.iter().chain([&commands::TABLE]);
    let selected_tables: Vec<_> =
        all_tables.clone().filter(|(title, _)| matches_filters(title)).collect();
    if selected_tables.is_empty() {
        eprintln!("no table title contains any of {filters:?}. The titles are:");
        for (title, _) in all_tables {
            eprintln!("  {title}");
        }
        std::process::exit(2);
    }
    let runner = runner::BenchmarkRunner::new();
    println!("ROCm in {}, on the virtual GPU", runner.rocm.prefix.display());
    for (title, print) in selected_tables {
        println!("\n## {title}\n");
        print(&runner);
    }
}
