//! Workload files: the gradients of a model, one `name<TAB>elements` line each, in the order of a backward pass.

use std::collections::HashSet;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// A tensor's name and its number of elements.
pub type Entry = (String, usize);

/// Reads a workload file.
pub fn load(path: &Path) -> Result<Vec<Entry>> {
    let read = || {
        let mut text = String::new();
        std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)?;
        ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is longer than {MAX_FILE_BYTES} bytes");
        parse(&text)
    };
    read().with_context(|| path.display().to_string())
}

/// Reads the text of a workload file.
pub fn parse(text: &str) -> Result<Vec<Entry>> {
    let (mut entries, mut names) = (Vec::new(), HashSet::new());
    for (number, line) in
        (1..).zip(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").split(['\n', '\r']).map(str::trim))
    {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let Some((name, len)) = line.split_once('\t').or(line.split_once(' ')).map(|(name, len)| (name, len.trim()))
        else {
            bail!("line {number}: {line:?} is not a name and a number of elements");
        };
        let len = len.parse().ok().with_context(|| format!("line {number}: {len:?} is not a number of elements"))?;
        ensure!(names.insert(name.trim().to_owned()), "line {number}: the name {:?} is used twice", name.trim());
        entries.push((name.trim().to_owned(), len));
    }
    ensure!(!entries.is_empty(), "it lists no tensors");
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_people_save_it_reads_as_a_clean_one() {
        assert_eq!(
            parse("\u{feff}# model\r\nfc.bias  10 \r\n\rfc 1\t7").unwrap(),
            parse("fc.bias\t10\nfc 1\t7\n").unwrap()
        );
    }

    #[test]
    fn a_bad_line_is_named() {
        for (text, cause) in [
            ("a\t1\nb\tmany", "line 2: \"many\""),
            ("a\t2 048", "\"2 048\""),
            ("a", "line 1"),
            ("a 1\na 2", "twice"),
            ("\n", "no tensors"),
        ] {
            assert!(parse(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
