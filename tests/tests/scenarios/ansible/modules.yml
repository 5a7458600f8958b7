# Everything that moves bytes or changes user, with names that are not ASCII.
- hosts: all
  gather_facts: false
  vars:
    there: "{{ playbook_dir }}/thère 東京"
  tasks:
    - copy: {src: données.bin, dest: "{{ there }}/"}
    - template: {src: modèle.j2, dest: "{{ there }}/rendu é"}
    - meta: reset_connection
    - fetch: {src: "{{ there }}/données.bin", dest: "{{ playbook_dir }}/revenu ü", flat: true}
    - raw: echo "żółć $LEASEHAND_HOST"; exit 3
      register: raw
      failed_when: raw.rc != 3 or raw.stdout_lines != ['żółć h1']
    - when: as_root | bool
      block:
        - copy: {src: données.bin, dest: "{{ playbook_dir }}/devenu ñ"}
          become: true
          become_user: nobody
        - command: id -un
          remote_user: root
          become: true
          become_user: daemon
          register: id
          failed_when: id.stdout != 'daemon'

- hosts: all
  gather_facts: false
  remote_user: "54321"
  tasks:
    - raw: id -u
      when: as_root | bool
      register: id
      failed_when: id.stdout_lines != ['54321']
