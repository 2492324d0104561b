//! Fetches the data set where the system has no copy.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::dataset::unpack;

pub const HOME: &str = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com";

/// Each file with the BLAKE3 hash of its unpacked contents.
const FILES: [(&str, &str); 4] = [
    ("train-images-idx3-ubyte.gz", "feaca08b36e07f8d504641a929bff1554884ef73964323e44e59e39a986b4c9e"),
    ("train-labels-idx1-ubyte.gz", "b4d9ea8013b029ef778c95ea7de31195ef443589877589523ad330db2829ebd6"),
    ("t10k-images-idx3-ubyte.gz", "a19b8c1e5f798e5a6fa7229093b630c04a620179497a1fa3a71e7334fb59a30b"),
    ("t10k-labels-idx1-ubyte.gz", "0a067399ed18bcc9d7dc26832b3b8e4481abf2d33fee04c611e90b9061296b90"),
];

const MAX_PACKED_BYTES: u64 = 32 << 20;
const TIMEOUT: Duration = Duration::from_secs(600);

/// That of Debian's package `dataset-fashion-mnist`, or else one in the user's cache.
pub fn default_folder() -> Result<PathBuf> {
    let system = Path::new("/usr/share/datasets/fashion-mnist");
    if system.is_dir() {
        return Ok(system.to_owned());
    }
    Ok(std::env::home_dir().context("there is no home folder; give --data")?.join(".cache/sirtaki/fashion-mnist"))
}

pub fn missing_files(folder: &Path, mirror: &str) -> Result<()> {
    let missing = || FILES.into_iter().filter(|(name, _)| !folder.join(name).exists());
    // Ranks take turns, so that only the first downloads. Without the lock they would merely all do so.
    let turn = missing().next().and_then(|_| std::fs::create_dir_all(folder).and_then(|()| File::open(folder)).ok());
    _ = turn.as_ref().map(File::lock);
    for (name, hash) in missing() {
        let url = format!("{}/{name}", mirror.trim_end_matches('/'));
        eprintln!("downloading {url}");
        fetch(&url, hash, folder, name).with_context(|| {
            format!("could not download {url} to {}; install dataset-fashion-mnist, or give --data", folder.display())
        })?;
    }
    Ok(())
}

/// The file appears whole or not at all, even if hosts that share the folder fetch it at once.
fn fetch(url: &str, hash: &str, folder: &Path, name: &str) -> Result<()> {
    let response = ureq::get(url).config().timeout_global(Some(TIMEOUT)).build().call()?;
    let packed = response.into_body().with_config().limit(MAX_PACKED_BYTES).read_to_vec()?;
    ensure!(
        blake3::hash(&unpack(packed.as_slice())?).to_hex().as_str() == hash,
        "it has other contents than it should"
    );
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&packed)?;
    file.persist(folder.join(name))?;
    Ok(())
}
