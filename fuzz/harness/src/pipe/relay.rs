//! A go-between that knows where a pipe's greeting and frames end, and tampers with them.

use std::io;

use arbitrary::Arbitrary;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The size of a header, and the place of its body's length: for the greeting, and for a frame.
const GREETING: (usize, usize) = (16, 12);
const FRAME: (usize, usize) = (24, 4);

#[derive(Arbitrary, Clone, Copy, Debug)]
pub(super) enum Number {
    Small(u8),
    NearPowerOfTwo(u8, i8),
    Any(u64),
}

impl Number {
    fn value(self) -> u64 {
        match self {
            Self::Small(value) => (value % 16).into(),
            Self::NearPowerOfTwo(exponent, offset) => 1u64
                .unbounded_shl((exponent % 65).into())
                .wrapping_add_signed((offset / 32).into()),
            Self::Any(value) => value,
        }
    }
}

#[derive(Arbitrary, Debug)]
pub(super) enum Edit {
    /// Passes on this many bytes, and then no more.
    Stall(u8),
    /// Passes on this many bytes, and hangs up.
    Cut(u8),
    Skip,
    Repeat,
    /// Sends the piece with this number again, first.
    Replay(u8),
    Byte(u16, u8),
    /// Replaces an aligned 64-bit word.
    Word(u8, Number),
    /// Replaces the nth number of a body in JSON.
    Digits(u8, Number),
    /// Replaces some bytes of the body with others, and corrects the length.
    Splice(u16, u8, Vec<u8>),
    Insert {
        kind: u8,
        words: [Number; 2],
        body: Vec<u8>,
    },
}

impl Edit {
    /// Whether a network could do it, with no peer that lies.
    pub(super) fn is_honest(&self) -> bool {
        matches!(self, Self::Stall(_) | Self::Cut(_))
    }
}

fn splice(
    piece: &mut Vec<u8>,
    (header, length_at): (usize, usize),
    start: usize,
    count: usize,
    with: &[u8],
) {
    let start = (header + start).min(piece.len());
    piece.splice(
        start..(start + count).min(piece.len()),
        with.iter().copied(),
    );
    let length = (piece.len() - header) as u32;
    piece[length_at..][..4].copy_from_slice(&length.to_le_bytes());
}

/// The start and the length of each run of digits.
fn numbers(body: &[u8]) -> Vec<(usize, usize)> {
    let runs = body.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let placed = runs.scan(0, |next, run| {
        Some((std::mem::replace(next, *next + run.len()), run))
    });
    placed
        .filter(|(_, run)| run[0].is_ascii_digit())
        .map(|(start, run)| (start, run.len()))
        .collect()
}

/// Passes one direction on, until it is cut or fails. Each edit comes with its piece's number.
pub(super) async fn pass_on(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    edits: Vec<(usize, &Edit)>,
) -> io::Result<()> {
    let mut earlier: Vec<Vec<u8>> = Vec::new();
    loop {
        let shape @ (header, length_at) = if earlier.is_empty() { GREETING } else { FRAME };
        let mut piece = vec![0; header];
        from.read_exact(&mut piece).await?;
        let length = u32::from_le_bytes(piece[length_at..].as_chunks().0[0]);
        piece.resize(header + length as usize, 0);
        from.read_exact(&mut piece[header..]).await?;
        let mut copies = 1;
        for (_, edit) in edits.iter().filter(|(number, _)| *number == earlier.len()) {
            let size = piece.len();
            match **edit {
                Edit::Stall(bytes) | Edit::Cut(bytes) => {
                    to.write_all(&piece[..usize::from(bytes) % size]).await?;
                    if let Edit::Stall(_) = edit {
                        std::future::pending::<()>().await;
                    }
                    return Ok(());
                }
                Edit::Skip => copies = 0,
                Edit::Repeat => copies += 1,
                Edit::Replay(number) => {
                    if let Some(number) = crate::place_in(&earlier, number) {
                        to.write_all(&earlier[number]).await?;
                    }
                }
                Edit::Byte(place, byte) => piece[usize::from(place) % size] = byte,
                Edit::Word(place, number) => {
                    piece.as_chunks_mut().0[usize::from(place) % (size / 8)] =
                        number.value().to_le_bytes()
                }
                Edit::Digits(nth, number) => {
                    if let Some((start, count)) = crate::pick(&numbers(&piece[header..]), nth) {
                        splice(
                            &mut piece,
                            shape,
                            start,
                            count,
                            number.value().to_string().as_bytes(),
                        );
                    }
                }
                Edit::Splice(start, count, ref with) => splice(
                    &mut piece,
                    shape,
                    usize::from(start) % size,
                    count.into(),
                    with,
                ),
                Edit::Insert {
                    kind,
                    words,
                    ref body,
                } => {
                    let first = (body.len() as u64) << 32 | u64::from(kind % 20);
                    let header = [first, words[0].value(), words[1].value()].map(u64::to_le_bytes);
                    to.write_all(&[header.as_flattened(), body].concat())
                        .await?;
                }
            }
        }
        to.write_all(&piece.repeat(copies)).await?;
        earlier.push(piece);
    }
}
