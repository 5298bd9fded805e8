package proxy

import (
	"bufio"
	"io"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/gateway/agent"
	"github.com/zariba-sandbox/zariba/internal/gateway/proxy/websocket"
)

// modelSocket carries a WebSocket to a model, message by message.
type modelSocket struct {
	x      *exchange
	socket *agent.Socket

	mu     sync.Mutex // both directions write to the client
	client io.Writer
}

func (s *modelSocket) tell(m websocket.Message) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, err := s.client.Write(m.Frame(false))
	return err
}

func (s *modelSocket) up(server io.Writer, client *bufio.Reader) error {
	room := func(size int) bool { return s.socket.Room(true, size) }
	return websocket.Messages(client, true, room, func(m websocket.Message) error {
		if !m.Control() {
			// What the sandbox did before it sent the message bears on what that may ask for.
			if err := s.x.recheck(); err != nil {
				return err
			}
			if reply := s.socket.FromClient(m.Payload); reply != nil {
				return s.tell(websocket.Text(reply))
			}
		}
		_, err := server.Write(m.Frame(true))
		return err
	})
}

func (s *modelSocket) down(server *bufio.Reader) error {
	room := func(size int) bool { return s.socket.Room(false, size) }
	return websocket.Messages(server, false, room, func(m websocket.Message) error {
		if s.x.masker != nil {
			m.Payload = []byte(s.x.masker.String(string(m.Payload)))
		}
		if m.Control() {
			return s.tell(m)
		}
		pass, denial := s.socket.FromServer(m.Payload)
		for _, m.Payload = range pass {
			if denial != nil {
				m = websocket.Text([]byte(s.x.masker.String(string(m.Payload))))
			}
			if err := s.tell(m); err != nil {
				return err
			}
		}
		if denial != nil {
			_ = s.tell(websocket.PolicyViolation()) // the connection ends either way
			return denial
		}
		return nil
	})
}
