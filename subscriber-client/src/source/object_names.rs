//! The names of the objects that belong to a slot.

/// The name of an object that belongs to a slot. It fits an identifier, however long the slot's name is.
pub fn object_name(prefix: &str, slot: &str) -> String {
    const MAX_NAME_BYTES: usize = 63;
    let name = format!("{prefix}_{slot}");
    if name.len() <= MAX_NAME_BYTES {
        return name;
    }
    let digest =
        slot.bytes().fold(0u32, |digest, byte| digest.wrapping_mul(31).wrapping_add(byte.into()));
    format!("{name:.54}_{digest:08x}")
}

/// The publication whose comment names the slot's owner.
pub fn owner_publication(slot: &str) -> String {
    object_name("pgmi_slot", slot)
}
