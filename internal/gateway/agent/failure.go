package agent

import (
	"encoding/json"
	"fmt"

	"github.com/zariba-sandbox/zariba/internal/plain"
)

// failure returns the messages with which the API's own server would end an answer. A stream gets
// each as an event of its type; a plain answer is the first.
func failure(api string, d *Denial, extra map[string]any) (messages [][]byte) {
	text := plain.Text(d.Error())
	details := map[string]any{"type": "permission_error", "code": "zariba_denied", "message": text}
	all := []map[string]any{{"type": "error", "error": details}}
	if api == openAIResponses {
		all[0]["code"], all[0]["message"] = details["code"], text
		// This code tells a client that the same call would fail again.
		failed := map[string]any{"object": "response", "status": "failed", "output": []any{}, "error": map[string]any{"code": "invalid_prompt", "message": text}}
		all = append(all, map[string]any{"type": "response.failed", "response": failed})
	}
	for _, message := range all {
		for name, v := range extra {
			message[name] = v
		}
		encoded, _ := json.Marshal(message) // it holds only strings and numbers
		messages = append(messages, encoded)
	}
	return messages
}

func failureEvents(api string, d *Denial) []byte {
	text := []byte("\n\n") // in case the last event has not had its blank line
	for i, message := range failure(api, d, nil) {
		if api == anthropicMessages || api == openAIResponses {
			text = fmt.Appendf(text, "event: %s\n", []string{"error", "response.failed"}[i])
		}
		text = fmt.Appendf(text, "data: %s\n\n", message)
	}
	return text
}
