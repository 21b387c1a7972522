//! The frames of a video, from a folder of images or from one array.

use std::path::{Path, PathBuf};

use flodl::{DType, Tensor, io};

use crate::command::Fallible;
use crate::images::{decode, entries, is_image};

pub enum Frames {
    Files(Vec<PathBuf>),
    Stack(Tensor),
}

impl Frames {
    /// At least one frame, and none from a file that is about to be written.
    pub fn open(input: &Path, outputs: [&Path; 2]) -> Fallible<Self> {
        let frames = if input.is_dir() { Self::list(input)? } else { Self::stack(input)? };
        let outputs = outputs.map(|path| path.canonicalize().ok());
        let files = if let Self::Files(files) = &frames { &files[..] } else { &[input.to_owned()] };
        if let Some(file) = files
            .iter()
            .find(|file| file.canonicalize().is_ok_and(|file| outputs.contains(&Some(file))))
        {
            Err(format!("{} is among the input, and would be overwritten", file.display()))?;
        }
        if frames.len() == 0 {
            Err(format!("{} has no frames", input.display()))?;
        }
        Ok(frames)
    }

    fn list(folder: &Path) -> Fallible<Self> {
        let mut files = entries(folder)?;
        files.retain(|path| is_image(path));
        files.sort_by_cached_key(|path| {
            counting_order(&path.file_stem().unwrap_or_default().to_string_lossy())
        });
        Ok(Self::Files(files))
    }

    fn stack(file: &Path) -> Fallible<Self> {
        let stack = io::read_npy(file).map_err(|error| {
            format!("{}\nThe input is a .npy file, or a folder of images such as `ffmpeg -i VIDEO FOLDER/%d.png` writes.", error.message())
        })?;
        match (stack.dtype(), &stack.shape()[..]) {
            (DType::U8, [_, _, _] | [_, _, _, 3]) => Ok(Self::Stack(stack)),
            (DType::U8, [_, _, _, 1]) => Ok(Self::Stack(stack.select(3, 0)?)),
            (dtype, shape) => Err(format!(
                "{} is {dtype}{shape:?}; expected u8[frames, height, width] or u8[frames, height, width, 3]",
                file.display()
            ))?,
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Files(files) => files.len(),
            Self::Stack(stack) => stack.shape()[0],
        }
    }

    /// What to call a frame in an error.
    pub fn name(&self, index: usize) -> String {
        match self {
            Self::Files(files) => files[index].display().to_string(),
            Self::Stack(_) => format!("frame {index}"),
        }
    }

    /// `u8[height, width]` or `u8[height, width, 3]`.
    pub fn get(&self, index: usize) -> Fallible<Tensor> {
        let image = match self {
            Self::Files(files) => {
                decode(&files[index]).map_err(|error| format!("{}: {error}", self.name(index)))?
            }
            Self::Stack(stack) => return Ok(stack.select(0, index as isize)?),
        };
        let (height, width) = (image.height() as usize, image.width() as usize);
        Ok(match image.color().has_color() {
            true => Tensor::from_slice(&image.into_rgb8(), &[height, width, 3])?,
            false => Tensor::from_slice(&image.into_luma8(), &[height, width])?,
        })
    }
}

/// Sorts `frame9` before `frame10`, in any case.
fn counting_order(name: &str) -> Vec<(usize, Vec<u8>)> {
    let name = name.to_lowercase();
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| match run[0].is_ascii_digit() {
        true => {
            let digits = Vec::from_iter(run.iter().copied().skip_while(|&digit| digit == b'0'));
            (digits.len(), digits)
        }
        false => (usize::MAX, run.to_vec()),
    })
    .collect()
}
