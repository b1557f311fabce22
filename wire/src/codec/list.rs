/// Byte strings stored end to end.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct ByteList {
    data: Vec<u8>,
    ends: Vec<usize>,
}

impl ByteList {
    pub fn with_capacity(count: usize, bytes: usize) -> Self {
        Self { data: Vec::with_capacity(bytes), ends: Vec::with_capacity(count) }
    }

    /// `lengths` must add up to the length of `data`.
    pub fn from_lengths(data: Vec<u8>, lengths: &[i64]) -> Self {
        let mut end = 0;
        let ends = lengths.iter().map(|&length| {
            end += length as usize;
            end
        });
        Self { ends: ends.collect(), data }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    #[inline]
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    #[inline]
    pub fn get(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.data[start..self.ends[index]]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        let mut start = 0;
        self.ends.iter().map(move |&end| &self.data[std::mem::replace(&mut start, end)..end])
    }

    pub fn lengths(&self) -> impl ExactSizeIterator<Item = usize> {
        let mut start = 0;
        self.ends.iter().map(move |&end| end - std::mem::replace(&mut start, end))
    }

    #[inline]
    pub fn push(&mut self, value: &[u8]) {
        self.push_with(|out| out.extend_from_slice(value));
    }

    #[inline]
    pub fn push_with(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        write(&mut self.data);
        self.ends.push(self.data.len());
    }

    pub fn truncate(&mut self, count: usize) {
        self.ends.truncate(count);
        self.data.truncate(self.ends.last().copied().unwrap_or(0));
    }
}

impl<'a> FromIterator<&'a [u8]> for ByteList {
    fn from_iter<I: IntoIterator<Item = &'a [u8]>>(values: I) -> Self {
        let values = values.into_iter();
        let mut list = Self::with_capacity(values.size_hint().0, 0);
        values.for_each(|value| list.push(value));
        list
    }
}
