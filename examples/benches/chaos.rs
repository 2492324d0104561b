//! The example through 200 faults, beside an undisturbed run. `cargo bench --bench chaos -- SEED` takes another seed.

#[path = "../tests/chaos/mod.rs"]
mod chaos;

use chaos::Fault;

const EPOCHS: u64 = 30;
const ROUNDS: usize = 20;

fn main() {
    let program = env!("CARGO_BIN_EXE_fashion-mnist");
    let seed = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1);
    let faults = Fault::ALL.repeat(ROUNDS);
    println!("{} faults in {EPOCHS} epochs, with seed {seed}", faults.len());
    let mut outcome = chaos::run(program, EPOCHS, faults, seed);
    println!("the same bits on all ranks, and every sample once in each epoch");
    println!("{} generations, {} steps started again", outcome.generations, outcome.repeated_steps);

    outcome.recoveries.sort();
    let [median, worst] = [outcome.recoveries.len() / 2, outcome.recoveries.len() - 1].map(|it| outcome.recoveries[it]);
    let kills = outcome.recoveries.len();
    println!(
        "SIGKILL to the next finished step: median {median:.0?} (target: under 500ms), worst {worst:.0?} of {kills}"
    );
    let undisturbed = chaos::run(program, EPOCHS, Vec::new(), seed).accuracy;
    println!("test accuracy: {:.1}%, undisturbed {undisturbed:.1}% (target: within 2 points)", outcome.accuracy);
}
