//! A cursor over big-endian bit fields that either reads or writes, so that each message's layout
//! is stated once.

pub(super) struct Cursor<'a> {
    bytes: &'a mut [u8],
    bit: usize,
    writing: bool,
}

impl<'a> Cursor<'a> {
    /// Fills the values that it is shown from `bytes`.
    pub(super) fn reading(bytes: &'a mut [u8]) -> Self {
        Self {
            bytes,
            bit: 0,
            writing: false,
        }
    }

    /// Fills `bytes`, which are zero, from the values that it is shown.
    pub(super) fn writing(bytes: &'a mut [u8]) -> Self {
        Self {
            bytes,
            bit: 0,
            writing: true,
        }
    }

    pub(super) fn skip(&mut self, bits: usize) -> &mut Self {
        self.bit += bits;
        self
    }

    /// A field no wider than its type. Writing keeps the value's low bits.
    pub(super) fn field<T>(&mut self, bits: usize, value: &mut T) -> &mut Self
    where
        T: Copy + Default + Into<u64> + TryFrom<u64>,
    {
        let (given, mut found) = ((*value).into(), 0);
        for place in (0..bits).rev() {
            let (byte, shift) = (&mut self.bytes[self.bit / 8], 7 - self.bit % 8);
            if self.writing {
                *byte |= ((given >> place & 1) as u8) << shift;
            }
            found |= u64::from(*byte >> shift & 1) << place;
            self.bit += 1;
        }
        *value = T::try_from(found).unwrap_or_default();
        self
    }

    pub(super) fn flag(&mut self, value: &mut bool) -> &mut Self {
        let mut bit = u8::from(*value);
        self.field(1, &mut bit);
        *value = bit == 1;
        self
    }

    pub(super) fn octets(&mut self, value: &mut [u8]) -> &mut Self {
        let place = &mut self.bytes[self.bit / 8..][..value.len()];
        if self.writing {
            place.copy_from_slice(value);
        } else {
            value.copy_from_slice(place);
        }
        self.skip(value.len() * 8)
    }

    /// All that is left. Its length is not on the wire, so the reader gets the padding too.
    pub(super) fn rest(&mut self, value: &mut Vec<u8>) {
        value.resize(self.bytes.len() - self.bit / 8, 0);
        self.octets(value);
    }
}
