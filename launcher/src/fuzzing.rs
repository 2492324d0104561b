//! What the property tests of the readers share.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

#[derive(Clone, Debug)]
enum Edit {
    /// Puts a word in the place of so many characters.
    Replace(usize, &'static str),
    BeforeLine(&'static str),
    AfterLine(&'static str),
    DropLine,
    CopyLine(Index),
    CutShort,
}

/// A few edits, each with its place in a text of any length.
#[derive(Clone, Debug)]
pub struct Damage(Vec<(Index, Edit)>);

pub fn damage(words: &'static [&'static str]) -> impl Strategy<Value = Damage> {
    let edit = prop_oneof![
        4 => (0..4_usize, select(words)).prop_map(|(len, word)| Edit::Replace(len, word)),
        2 => select(words).prop_map(Edit::BeforeLine),
        2 => select(words).prop_map(Edit::AfterLine),
        2 => Just(Edit::DropLine),
        2 => any::<Index>().prop_map(Edit::CopyLine),
        1 => Just(Edit::CutShort),
    ];
    vec((any::<Index>(), edit), 1..4).prop_map(Damage)
}

impl Damage {
    pub fn done_to(&self, text: &str) -> String {
        let mut text: Vec<char> = text.chars().collect();
        for (place, edit) in &self.0 {
            let at = place.index(text.len() + 1);
            let start_of = |at: usize| text[..at].iter().rposition(|&c| c == '\n').map_or(0, |newline| newline + 1);
            let (start, end) = (start_of(at), at + text[at..].iter().take_while(|&&c| c != '\n').count());
            let (range, new): (_, String) = match *edit {
                Edit::Replace(len, word) => (at..text.len().min(at + len), word.into()),
                Edit::BeforeLine(word) => (start..start, word.into()),
                Edit::AfterLine(word) => (end..end, word.into()),
                Edit::DropLine => (start..text.len().min(end + 1), String::new()),
                Edit::CopyLine(to) => {
                    let to = start_of(to.index(text.len() + 1));
                    (to..to, text[start..end].iter().chain(&['\n']).collect())
                }
                Edit::CutShort => (at..text.len(), String::new()),
            };
            text.splice(range, new.chars());
        }
        text.into_iter().collect()
    }
}
