//! Numbered checkpoints in a folder, each of which appears and disappears in one rename.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind::NotFound};
use std::path::{Path, PathBuf};

use super::format::{self, Unreadable};
use crate::error::{Error, ErrorKind, Result};
use crate::os;
use crate::training::Snapshot;

/// The starts of names, which go on with a number.
const WHOLE: &str = "checkpoint-";
const WRITING: &str = ".writing-";
const REMOVING: &str = ".removing-";

#[derive(Clone, Debug)]
pub(super) struct Folder {
    pub path: PathBuf,
    pub keep: usize,
}

impl Folder {
    pub fn latest(&self) -> Result<Option<(u64, Snapshot)>> {
        let mut damage = Vec::new();
        for (number, path) in self.list(WHOLE).map_err(|cause| self.could_not("read", cause))?.into_iter().rev() {
            match format::read(&path) {
                Ok(snapshot) => {
                    damage.iter().for_each(|damage| os::warn(format_args!("{damage}; using {}", path.display())));
                    return Ok(Some((number, snapshot)));
                }
                Err(Unreadable::Damaged(how)) => damage.push(format!("{} is damaged: {how}", path.display())),
                Err(Unreadable::FromLaterRelease(version)) => {
                    let (path, ours) = (path.display(), format::VERSION);
                    let problem =
                        format!("{path} has format {version}, and this Sirtaki reads up to {ours}; upgrade it");
                    return Err(Error::new(ErrorKind::Storage, problem));
                }
            }
        }
        if damage.is_empty() {
            return Ok(None);
        }
        let problem = format!("no checkpoint is whole: {}; remove them to start afresh", damage.join("; "));
        Err(Error::new(ErrorKind::Storage, problem))
    }

    /// `fill` writes the files into the folder that it is given.
    pub fn add(&self, number: u64, fill: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let could_not = |cause| self.could_not(&format!("write checkpoint {number} in"), cause);
        let staging = self.private(WRITING, number).map_err(could_not)?;
        fs::create_dir_all(&staging).map_err(could_not)?;
        match fill(&staging).and_then(|()| self.publish(&staging, number)) {
            // Leftovers are only a waste of space, and the next checkpoint tries again.
            Ok(()) => _ = self.prune(number),
            // The writer of a later checkpoint has taken this one for a leftover.
            Err(cause) if cause.kind() == NotFound && self.has_later_than(number) => {}
            Err(cause) => {
                _ = fs::remove_dir_all(&staging);
                return Err(could_not(cause));
            }
        }
        Ok(())
    }

    pub fn could_not(&self, action: &str, cause: io::Error) -> Error {
        Error::new(ErrorKind::Storage, format!("could not {action} {}: {cause}", self.path.display()))
    }

    fn publish(&self, staging: &Path, number: u64) -> io::Result<()> {
        let target = self.path.join(format!("{WHOLE}{number:012}"));
        if target.exists() {
            self.set_aside(&target)?;
        }
        fs::rename(staging, target)?;
        File::open(&self.path)?.sync_all()
    }

    /// Counts only from `number` down, so neither a damaged later checkpoint nor a late writer pushes out a good one.
    fn prune(&self, number: u64) -> io::Result<()> {
        let old = self.list(WHOLE)?.into_iter().rev().filter(|(other, _)| *other <= number).skip(self.keep);
        let abandoned = self.list(WRITING)?.into_iter().filter(|(other, _)| *other < number);
        old.chain(abandoned).try_for_each(|(_, path)| self.set_aside(&path))?;
        self.list(REMOVING)?.into_iter().try_for_each(|(_, path)| fs::remove_dir_all(path))
    }

    fn set_aside(&self, path: &Path) -> io::Result<()> {
        fs::rename(path, self.private(REMOVING, 0)?)
    }

    fn has_later_than(&self, number: u64) -> bool {
        self.list(WHOLE).is_ok_and(|all| all.last().is_some_and(|(last, _)| *last > number))
    }

    /// A name that no other writer has.
    fn private(&self, start: &str, number: u64) -> io::Result<PathBuf> {
        Ok(self.path.join(format!("{start}{number}-{:.16}", blake3::Hash::from_bytes(os::random()?).to_hex())))
    }

    /// In ascending order. A copy that someone has named `checkpoint-12-best` is none of ours.
    fn list(&self, start: &str) -> io::Result<Vec<(u64, PathBuf)>> {
        let mut found = BTreeSet::new();
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            let rest = path.file_name().and_then(|name| name.to_str()?.strip_prefix(start));
            let digits = if start == WHOLE { rest } else { rest.and_then(|rest| rest.split('-').next()) };
            found.extend(digits.and_then(|digits| digits.parse::<u64>().ok()).map(|number| (number, path.clone())));
        }
        Ok(found.into_iter().collect())
    }
}
