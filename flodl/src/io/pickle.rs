//! Python's pickle format, read as data.
//!
//! A pickle is a program for a stack machine. This one calls nothing: a call is noted as a node, for
//! `pytorch` to recognise or refuse. Nodes refer to each other by their places in one list, so
//! neither depth nor cycles can harm the reading.

use std::collections::HashMap;
use std::io::{BufRead, Read};

use super::source::Source;
use crate::Scalar;
use crate::error::{Error, Result};

pub(super) type Id = usize;

#[derive(Debug)]
pub(super) enum Node {
    None,
    Number(Scalar),
    /// An integer beyond `i64`.
    Huge(i128),
    Text(String),
    Bytes,
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// Such as `collections.OrderedDict`.
    Name(String),
    /// What is called and its arguments, and any keys and values that were then set in the result.
    Call(Id, Id, Vec<Id>),
    /// A reference to data outside the pickle.
    Outside(Id),
}

pub(super) struct Pickle {
    pub nodes: Vec<Node>,
    pub root: Id,
    /// What was set as attributes of any of the nodes.
    pub attributes: Vec<Id>,
}

/// A pickle of a model has about a dozen for each tensor.
const MOST_INSTRUCTIONS: usize = 1 << 24;
const LONGEST_NAME: u64 = 1000;

pub(super) fn read(source: &Source<'_>, input: &mut dyn BufRead) -> Result<Pickle> {
    let mut machine = Machine {
        source,
        input,
        nodes: Vec::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        attributes: Vec::new(),
        memo: HashMap::new(),
    };
    for _ in 0..MOST_INSTRUCTIONS {
        match machine.integer(1)? as u8 {
            b'.' => {
                return Ok(Pickle {
                    root: machine.pop()?,
                    nodes: machine.nodes,
                    attributes: machine.attributes,
                });
            }
            instruction => machine.run(instruction)?,
        }
    }
    Err(source.malformed(format!("has more than {MOST_INSTRUCTIONS} instructions")))
}

struct Machine<'a> {
    source: &'a Source<'a>,
    input: &'a mut dyn BufRead,
    nodes: Vec<Node>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    attributes: Vec<Id>,
    memo: HashMap<usize, Id>,
}

impl Machine<'_> {
    /// The comments give Python's names of the instructions.
    fn run(&mut self, instruction: u8) -> Result<()> {
        let node = match instruction {
            0x80 => return self.integer(1).map(drop), // PROTO
            0x95 => return self.integer(8).map(drop), // FRAME
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'q' | b'r' | 0x94 => return self.remember(instruction), // BINPUT, LONG_BINPUT, MEMOIZE
            b'h' | b'j' => return self.recall(instruction),          // BINGET, LONG_BINGET
            b'a' => return self.take(1).and_then(|items| self.extend(items, false)), // APPEND
            b's' => return self.take(2).and_then(|items| self.extend(items, true)), // SETITEM
            b'e' | 0x90 => return self.take_marked().and_then(|items| self.extend(items, false)),
            b'u' => return self.take_marked().and_then(|items| self.extend(items, true)),
            b'b' => return self.pop().map(|state| self.attributes.push(state)), // BUILD

            b'N' => Node::None,
            0x88 | 0x89 => Node::Number((instruction == 0x88).into()),
            b'K' => Node::Number((self.integer(1)? as i64).into()),
            b'M' => Node::Number((self.integer(2)? as i64).into()),
            b'J' => Node::Number((self.integer(4)? as i32).into()),
            0x8a => self.long()?,
            b'G' => Node::Number(f64::from_bits((self.integer(8)? as u64).swap_bytes()).into()),
            0x8c | b'U' => self.text(1)?,
            b'X' | b'T' => self.text(4)?,
            b'C' => self.counted(1).map(|_| Node::Bytes)?,
            b'B' => self.counted(4).map(|_| Node::Bytes)?,
            b']' | b')' | 0x8f => Node::List(Vec::new()),
            0x85..=0x87 => Node::List(self.take(usize::from(instruction - 0x84))?), // TUPLE1 to 3
            b't' | 0x91 => Node::List(self.take_marked()?),
            b'}' => Node::Dict(Vec::new()),
            b'c' => Node::Name(format!("{}.{}", self.line()?, self.line()?)), // GLOBAL
            0x93 => self.name_from_stack()?,
            b'R' | 0x81 => self.take(2).map(|call| Node::Call(call[0], call[1], Vec::new()))?,
            b'Q' => Node::Outside(self.pop()?), // BINPERSID
            _ => {
                return Err(self.source.malformed(format!(
                    "is damaged, or has the rare pickle instruction {instruction:#04x}"
                )));
            }
        };
        self.stack.push(self.nodes.len());
        self.nodes.push(node);
        Ok(())
    }

    fn damaged(&self) -> Error {
        self.source.malformed("is damaged: its pickle does not hold together")
    }

    /// Little-endian and unsigned.
    fn integer(&mut self, width: usize) -> Result<usize> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..width]).map_err(|error| self.source.failed(error))?;
        Ok(usize::from_le_bytes(bytes))
    }

    fn counted(&mut self, width: usize) -> Result<Vec<u8>> {
        let count = self.integer(width)?;
        self.source.exactly(count, self.input)
    }

    fn text(&mut self, width: usize) -> Result<Node> {
        Ok(String::from_utf8(self.counted(width)?).map_or(Node::Bytes, Node::Text))
    }

    fn long(&mut self) -> Result<Node> {
        let bytes = self.counted(1)?;
        let sign = if bytes.last().is_some_and(|&byte| byte >= 0x80) { -1 } else { 0 };
        if bytes.len() > size_of::<i128>() {
            return Err(self.source.malformed("holds an integer of more than 128 bits"));
        }
        let value =
            bytes.iter().rev().fold(sign, |value: i128, &byte| value << 8 | i128::from(byte));
        Ok(i64::try_from(value).map_or(Node::Huge(value), |value| Node::Number(value.into())))
    }

    fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        (&mut self.input)
            .take(LONGEST_NAME)
            .read_until(b'\n', &mut line)
            .map_err(|error| self.source.failed(error))?;
        Ok(String::from_utf8_lossy(line.trim_ascii_end()).into_owned())
    }

    fn name_from_stack(&mut self) -> Result<Node> {
        let parts = self.take(2)?;
        match (&self.nodes[parts[0]], &self.nodes[parts[1]]) {
            (Node::Text(module), Node::Text(name)) => {
                Ok(Node::Name(format!("{module:.200}.{name:.200}")))
            }
            _ => Err(self.damaged()),
        }
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(|| self.damaged())
    }

    fn take(&mut self, count: usize) -> Result<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(|| self.damaged())?;
        Ok(self.stack.split_off(start))
    }

    fn take_marked(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.take(count.ok_or_else(|| self.damaged())?)
    }

    fn extend(&mut self, items: Vec<Id>, pairs: bool) -> Result<()> {
        let whole = items.len().is_multiple_of(2);
        match self.stack.last().map(|&top| &mut self.nodes[top]) {
            Some(Node::List(own)) if !pairs => own.extend(items),
            Some(Node::Dict(own) | Node::Call(.., own)) if pairs && whole => own.extend(items),
            _ => return Err(self.damaged()),
        }
        Ok(())
    }

    fn remember(&mut self, instruction: u8) -> Result<()> {
        let number = match instruction {
            b'q' => self.integer(1)?,
            b'r' => self.integer(4)?,
            _ => self.memo.len(),
        };
        let top = self.stack.last().copied().ok_or_else(|| self.damaged())?;
        self.memo.insert(number, top);
        Ok(())
    }

    fn recall(&mut self, instruction: u8) -> Result<()> {
        let number = self.integer(if instruction == b'h' { 1 } else { 4 })?;
        self.stack.push(self.memo.get(&number).copied().ok_or_else(|| self.damaged())?);
        Ok(())
    }
}
