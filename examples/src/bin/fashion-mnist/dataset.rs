//! Reads Fashion-MNIST (Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, 2017; MIT licence).

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use flate2::read::GzDecoder;

pub const PIXELS: usize = 28 * 28;
pub const CLASSES: usize = 10;

/// The largest file is 47 MB when unpacked.
const MAX_BYTES: u64 = 64 << 20;

pub struct Dataset {
    images: Vec<u8>,
    labels: Vec<u8>,
}

impl Dataset {
    /// `split` is `train` or `t10k`.
    pub fn load(folder: &Path, split: &str) -> Result<Self> {
        let read = |name: String, item_shape: &[u32]| {
            let path = folder.join(name);
            let items =
                File::open(&path).map_err(Into::into).and_then(unpack).and_then(|bytes| items(bytes, item_shape));
            items.with_context(|| format!("could not read {}", path.display()))
        };
        let images = read(format!("{split}-images-idx3-ubyte.gz"), &[28, 28])?;
        let labels = read(format!("{split}-labels-idx1-ubyte.gz"), &[])?;
        ensure!(
            images.len() == labels.len() * PIXELS,
            "the {split} images and labels in {} differ in number",
            folder.display()
        );
        Ok(Self { images, labels })
    }

    pub fn len(&self) -> usize {
        self.labels.len()
    }

    /// Images with pixels from 0 to 1, and their labels.
    pub fn batch(&self, samples: impl Iterator<Item = usize>, device: &Device) -> Result<(Tensor, Tensor)> {
        let (mut images, mut labels) = (Vec::new(), Vec::new());
        for sample in samples {
            images.extend(self.images[sample * PIXELS..][..PIXELS].iter().map(|&pixel| f32::from(pixel) / 255.0));
            labels.push(u32::from(self.labels[sample]));
        }
        Ok((Tensor::from_vec(images, (labels.len(), PIXELS), device)?, Tensor::new(labels, device)?))
    }
}

pub fn unpack(packed: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    GzDecoder::new(packed).take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// An IDX file is a type code, its extents as big-endian words, and then the items.
fn items(mut bytes: Vec<u8>, item_shape: &[u32]) -> Result<Vec<u8>> {
    let header_words = 2 + item_shape.len();
    let header: Vec<_> = bytes.as_chunks().0.iter().take(header_words).map(|word| u32::from_be_bytes(*word)).collect();
    let is_expected =
        header.len() == header_words && header[0] == 0x801 + item_shape.len() as u32 && header[2..] == *item_shape;
    ensure!(is_expected, "it is not an IDX file of bytes in items of shape {item_shape:?}");
    bytes.drain(..4 * header_words);
    ensure!(
        bytes.len() == header[1..].iter().map(|&extent| extent as usize).product::<usize>(),
        "its length does not match its header"
    );
    Ok(bytes)
}
