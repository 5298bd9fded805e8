package search

import "container/heap"

// queue gives out first what compares lowest.
type queue[T any] struct {
	items   []T
	compare func(a, b T) int
}

func (q *queue[T]) Len() int           { return len(q.items) }
func (q *queue[T]) Less(i, j int) bool { return q.compare(q.items[i], q.items[j]) < 0 }
func (q *queue[T]) Swap(i, j int)      { q.items[i], q.items[j] = q.items[j], q.items[i] }
func (q *queue[T]) Push(item any)      { q.items = append(q.items, item.(T)) }

func (q *queue[T]) Pop() any {
	last := len(q.items) - 1
	item := q.items[last]
	clear(q.items[last:])
	q.items = q.items[:last]
	return item
}

func (q *queue[T]) add(item T) { heap.Push(q, item) }
func (q *queue[T]) take() T    { return heap.Pop(q).(T) }

// moved follows a change to the first item.
func (q *queue[T]) moved() { heap.Fix(q, 0) }
