package policy

// Tighter returns the lower of two limits, where zero means none.
func Tighter[T int | int64 | float64](a, b T) T {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}
