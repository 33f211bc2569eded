"""Drop-ins for torch's own attention, and what they share with those for other libraries."""
