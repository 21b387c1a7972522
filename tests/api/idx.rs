//! The IDX reader.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use flodl::io::read_idx;
use flodl::{ErrorKind, Result, Tensor};

use crate::assert_fails;

const BYTES: &[u8] = b"\0\0\x08\x02\0\0\0\x02\0\0\0\x03\x01\x02\x03\x04\x05\xff";

fn read(content: &[u8]) -> Result<Tensor> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("my images.idx");
    std::fs::write(&path, content)?;
    read_idx(path)
}

fn gzipped(content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

#[track_caller]
fn assert_malformed(content: &[u8], cause: &str) {
    assert_fails(read(content), ErrorKind::Format, &["my images.idx", cause]);
}

#[test]
fn gzip_is_found_from_the_content() -> Result<()> {
    let in_two_members = [gzipped(&BYTES[..7]), gzipped(&BYTES[7..])].concat();
    for content in [BYTES, &gzipped(BYTES), &in_two_members] {
        let images = read(content)?;
        assert_eq!(
            (images.shape(), images.to_vec::<u8>()?),
            (vec![2, 3], vec![1, 2, 3, 4, 5, 255])
        );
    }
    Ok(())
}

#[test]
fn every_type_is_big_endian() -> Result<()> {
    let one = |code: u8, element: &[u8]| read(&[&[0, 0, code, 1, 0, 0, 0, 1], element].concat());
    assert_eq!(one(0x09, &[0xfe])?.item::<i8>()?, -2);
    assert_eq!(one(0x0b, &[1, 2])?.item::<i16>()?, 258);
    assert_eq!(one(0x0c, &[0xff, 0xff, 0xff, 0])?.item::<i32>()?, -256);
    assert_eq!(one(0x0d, &[0x3f, 0xc0, 0, 0])?.item::<f32>()?, 1.5);
    assert_eq!(one(0x0e, &[0xc0, 0x04, 0, 0, 0, 0, 0, 0])?.item::<f64>()?, -2.5);
    assert_eq!(read(b"\0\0\x08\x01\0\0\0\0")?.shape(), [0]);
    Ok(())
}

#[test]
fn a_file_cut_at_any_point_is_refused() {
    for content in [BYTES, &gzipped(BYTES)] {
        for length in 2..content.len() {
            assert_malformed(&content[..length], "cut short");
        }
    }
}

#[test]
fn other_faults_are_named() {
    assert_malformed(b"", "empty");
    assert_malformed(b"<!DOCTYPE html>", "web page");
    assert_malformed(b"version https://git-lfs.github.com/spec/v1", "Git LFS");
    assert_malformed(b"PK\x03\x04", "zip");
    assert_malformed(b"\x03\x08\0\0", "little-endian");
    assert_malformed(b"\0\0\x07\x01\0\0\0\0", "0x07");
    assert_malformed(&gzipped(&gzipped(BYTES)), "twice");
    assert_malformed(&[BYTES, b"\0"].concat(), "more data");
    let mut damaged = gzipped(BYTES);
    *damaged.iter_mut().nth_back(5).unwrap() ^= 1;
    assert_malformed(&damaged, "damaged: corrupt gzip");
    assert_fails(read_idx("no such file"), ErrorKind::Io, &["no such file"]);
}

#[test]
fn absurd_sizes_are_refused_without_allocating_them() {
    assert_malformed(&[b"\0\0\x08\x02".as_slice(), &[0x7f; 8]].concat(), "cut short");
    assert_malformed(&[b"\0\0\x0e\x03".as_slice(), &[0xff; 12]].concat(), "no file can");
}
