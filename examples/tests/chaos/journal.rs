//! Checks a whole run from the lines that its workers wrote as they started each step.

use std::collections::BTreeMap;

pub struct Line {
    pub process: i32,
    pub generation: u64,
    pub rank: usize,
    pub size: usize,
    pub step: u64,
    weights: u64,
    samples: Vec<u64>,
}

impl Line {
    pub fn parse(text: &str) -> Self {
        let numbers: Vec<u64> = text.split_whitespace().map(|word| word.parse().expect(text)).collect();
        let (&[process, generation, rank, size, step, weights], samples) = numbers.split_first_chunk().expect(text);
        let (process, rank, size) = (process as i32, rank as usize, size as usize);
        Self { process, generation, rank, size, step, weights, samples: samples.to_vec() }
    }
}

/// Panics unless all ranks always had the same weights, and the steps that led to the final weights took each of `len`
/// samples once in each epoch. Returns how many steps were started more than once.
pub fn check(lines: &[Line], epochs: u64, len: u64) -> usize {
    let mut steps = BTreeMap::<_, Vec<&Line>>::new();
    lines.iter().for_each(|line| steps.entry((line.step, line.generation)).or_default().push(line));
    for ((step, generation), ranks) in &steps {
        assert!(ranks.iter().all(|it| it.weights == ranks[0].weights), "weights differ at {step} in {generation}");
    }

    // From the end, find the step that made each step's weights: one that all its ranks started, in the same generation
    // or else in an earlier one that is known to have reached these weights, or else in the latest that ended there.
    let (&(last, mut generation), ranks) = steps.last_key_value().expect("the journal is empty");
    assert_eq!(ranks.len(), ranks[0].size, "not all ranks finished");
    let mut samples = Vec::new();
    for step in (0..last).rev() {
        let weights_after = |generation| steps.get(&(step + 1, generation)).map(|ranks| ranks[0].weights);
        let (wanted, attempts) = (weights_after(generation), steps.range((step, 0)..=(step, generation)));
        let whole = attempts.filter(|(_, ranks)| ranks.len() == ranks[0].size).map(|(&(_, it), ranks)| (it, ranks));
        let possible = whole.filter(|&(it, _)| weights_after(it).is_none_or(|found| Some(found) == wanted));
        let found = possible.max_by_key(|&(it, _)| (weights_after(it).is_some(), it));
        let (earlier, ranks) = found.unwrap_or_else(|| panic!("no step {step} leads to generation {generation}"));
        samples.extend(ranks.iter().flat_map(|line| line.samples.iter().copied()));
        generation = earlier;
    }
    assert_eq!(samples.len() as u64, epochs * len);
    for epoch in samples.chunks_mut(len as usize) {
        epoch.sort_unstable();
        assert!(epoch.iter().copied().eq(0..len), "an epoch did not take every sample once");
    }
    steps.len() - last as usize - 1
}
